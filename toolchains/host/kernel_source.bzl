"""Lets the host's compiler take a kernel source."""

load("@bazel_skylib//lib:paths.bzl", "paths")
load("@bazel_skylib//rules:write_file.bzl", "write_file")
load("@rules_cc//cc:defs.bzl", "cc_library")

visibility("//toolchains/...")

KERNEL_COPTS = [
    "-O3",
    "-Werror",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-strict-aliasing",
]

def kernel_source(name, src, library, **kwargs):
    """Declares `<name>.cc` to compile, and `<name>.source` for it to depend on.

    Bazel's C++ rules compile no file that ends in .cu, but they let one be included.
    """
    cc_library(name = name + ".source", textual_hdrs = [src], deps = [library], **kwargs)
    label = native.package_relative_label(src)
    write_file(
        name = name + ".includer",
        out = name + ".cc",
        content = ["#include \"{}\"".format(paths.join(label.package, label.name)), ""],
        **kwargs
    )

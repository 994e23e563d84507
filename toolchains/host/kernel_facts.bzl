"""Extracts from a kernel source what the host needs to launch it: kernels/runtime/kernel_facts.h."""

load("@rules_cc//cc:defs.bzl", "cc_library")
load("//toolchains:architecture.bzl", "target_macros")
load(":kernel_source.bzl", "kernel_source")

visibility("//...")

_WAVE_SIZES = [32, 64]

def kernel_facts(name, src, deps):
    """Declares a `cc_library` that records each kernel's struct and geometry, for each warp size.

    Args:
      name: The library's name.
      src: The `.cu` file that defines the kernels.
      deps: `cc_library` targets of the headers that it includes.
    """
    private = {"tags": ["manual"], "visibility": ["//visibility:private"]}
    cc_library(name = name + ".headers", deps = deps + [Label("//kernels/runtime:headers")], **private)
    kernel_source(name, src, name + ".headers", **private)
    for wave_size in _WAVE_SIZES:
        cc_library(
            name = "{}.wave{}".format(name, wave_size),
            srcs = [name + ".cc"],
            copts = ["-Wno-unused"],
            local_defines = target_macros(wave_size, capabilities = []) + ["OPKILN_FACTS_ONLY", "OPKILN_MOCK_DEVICE"],
            implementation_deps = [name + ".source"],
            alwayslink = True,
            **private
        )
    cc_library(name = name, deps = ["{}.wave{}".format(name, each) for each in _WAVE_SIZES])

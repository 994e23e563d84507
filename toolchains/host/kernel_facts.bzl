"""Extracts from a kernel source what the host needs to launch it: kernels/runtime/kernel_facts.h."""

load("@rules_cc//cc:defs.bzl", "cc_library")
load("//toolchains:architecture.bzl", "kinds_of")
load("//toolchains/cuda:architectures.bzl", "CUDA")
load("//toolchains/rocm:architectures.bzl", "ROCM")
load(":kernel_source.bzl", "kernel_source")

visibility("//...")

def kernel_facts(name, src, deps, uses_tiles):
    """Declares a `cc_library` that records each kernel's struct and geometry, for each kind of GPU.

    Args:
      name: The library's name.
      src: The `.cu` file that defines the kernels.
      deps: `cc_library` targets of the headers that it includes.
      uses_tiles: Whether the facts may depend on more than the warp size.
    """
    private = {"tags": ["manual"], "visibility": ["//visibility:private"]}
    cc_library(name = name + ".headers", deps = deps + [Label("//kernels/runtime:headers")], **private)
    kernel_source(name, src, name + ".headers", **private)
    libraries = []
    for (wave_size, capabilities), macros in kinds_of(ROCM.architectures + CUDA.architectures, uses_tiles).items():
        libraries.append(".".join([name, "wave{}".format(wave_size)] + list(capabilities[-1:])))
        cc_library(
            name = libraries[-1],
            srcs = [name + ".cc"],
            copts = ["-Wno-unused"],
            local_defines = macros + ["OPKILN_FACTS_ONLY"],
            implementation_deps = [name + ".source"],
            alwayslink = True,
            **private
        )
    cc_library(name = name, deps = libraries)

"""The targets of a family of kernels."""

load("@rules_cc//cc:defs.bzl", "cc_library")
load("//toolchains:defs.bzl", "gpu_kernel")
load("//toolchains/host:cpu_kernel.bzl", "cpu_kernel")
load("//toolchains/host:kernel_facts.bzl", "kernel_facts")

visibility("//kernels/...")

def _family(name, deps, on_cpu, host_srcs = [], host_deps = [], uses_tiles = False):
    cc_library(name = "headers", hdrs = native.glob(["**/*.h"]), deps = deps)
    gpu_kernel(name = name, src = name + ".cu", deps = ["headers"], uses_tiles = uses_tiles)
    if on_cpu:
        cpu_kernel(name = "cpu", src = name + ".cu", deps = ["headers"])
    cc_library(
        name = "host",
        srcs = host_srcs,
        deps = ["headers", Label("//kernels/runtime")] + (["cpu"] if on_cpu else []) + host_deps,
        alwayslink = True,
    )

def _planned_family(name, deps, on_cpu, uses_tiles = False):
    kernel_facts(name = "facts", src = name + ".cu", deps = ["headers"], uses_tiles = uses_tiles)
    _family(name, deps, on_cpu, host_deps = ["facts"], uses_tiles = uses_tiles)

def optimizer_family(name, deps = [], host_deps = []):
    """Compiles `<name>.cu` for every device, and shares any struct in `options.h` with Python.

    The targets are `<name>` for the GPUs, `host` for the core library, and `headers`.

    Args:
      name: The family's name.
      deps: Libraries of the headers that it takes from other families.
      host_deps: What else it puts in the core library.
    """
    options = native.glob(["options.cc"], allow_empty = True)
    _family(name, deps + [Label("//kernels/multi_tensor:elementwise")], True, options, host_deps)

def row_family(name, on_cpu = False, uses_capabilities = False):
    """Declares a family of kernels over the rows of a matrix, in `<name>.cu`.

    Args:
      name: The family's name.
      on_cpu: Whether its streamed kernels are compiled for the CPU too, as torch lacks the op.
      uses_capabilities: Whether its geometry depends on more than the warp size, as a tile's does.
    """
    _planned_family(name, [Label("//kernels/rows:headers")], on_cpu, uses_tiles = uses_capabilities)

def tile_family(name, deps = []):
    """Declares a family of GPU kernels that multiply tiles, in `<name>.cu`.

    Args:
      name: The family's name.
      deps: Libraries of the headers that it takes from other families.
    """
    _planned_family(name, deps + [Label("//kernels/portable")], on_cpu = False, uses_tiles = True)

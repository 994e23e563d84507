"""The targets of a family of kernels."""

load("@rules_cc//cc:defs.bzl", "cc_library")
load("//toolchains:defs.bzl", "gpu_kernel")
load("//toolchains/host:cpu_kernel.bzl", "cpu_kernel")

visibility("//kernels/...")

def _family(name, structs, deps, on_cpu, host_deps = [], uses_tiles = False):
    cc_library(name = "headers", hdrs = native.glob(["*.h"]), deps = deps)
    gpu_kernel(name = name, src = name + ".cu", deps = ["headers"], uses_tiles = uses_tiles)
    if on_cpu:
        cpu_kernel(name = "cpu", src = name + ".cu", deps = ["headers"])
    cc_library(
        name = "host",
        srcs = [structs],
        deps = ["headers", Label("//kernels/runtime")] + (["cpu"] if on_cpu else []) + host_deps,
        alwayslink = True,
    )

def optimizer_family(name, deps = [], host_deps = []):
    """Compiles `<name>.cu` for every device, and shares the struct in `options.h` with Python.

    The targets are `<name>` for the GPUs, `host` for the core library, and `headers`.

    Args:
      name: The family's name.
      deps: Libraries of the headers that it takes from other families.
      host_deps: What else it puts in the core library.
    """
    _family(name, "options.cc", deps + [Label("//kernels/multi_tensor:elementwise")], True, host_deps)

def row_family(name, on_cpu = False):
    """Declares a family of kernels over the rows of a matrix, with structs in `arguments.h`.

    Args:
      name: The family's name.
      on_cpu: Whether its streamed kernels are compiled for the CPU too, as torch lacks the op.
    """
    _family(name, "arguments.cc", [Label("//kernels/rows:headers")], on_cpu)

def tile_family(name):
    """Declares a family of GPU kernels that multiply tiles, with structs in `arguments.h`.

    Args:
      name: The family's name.
    """
    _family(name, "arguments.cc", [Label("//kernels/portable")], on_cpu = False, uses_tiles = True)

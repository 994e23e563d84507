"""An optimizer's targets."""

load("@rules_cc//cc:defs.bzl", "cc_library")
load("//toolchains:defs.bzl", "gpu_kernel")
load("//toolchains/host:cpu_kernel.bzl", "cpu_kernel")

visibility("//kernels/...")

def optimizer_family(name, hdrs = [], deps = [], host_deps = []):
    """Compiles `<name>.cu` for every device, and shares the struct in `options.h` with Python.

    The targets are `<name>` for the GPUs, `host` for the core library, and `rule` for the headers.

    Args:
      name: The family's name.
      hdrs: Its headers other than `options.h`.
      deps: The `rule` targets of families that it builds on.
      host_deps: What else it puts in the core library.
    """
    driver = [Label("//kernels/multi_tensor:elementwise")]
    cc_library(name = "rule", hdrs = ["options.h"] + hdrs, deps = deps + driver)
    gpu_kernel(name = name, src = name + ".cu", deps = ["rule"])
    cpu_kernel(name = "cpu", src = name + ".cu", deps = ["rule"])
    cc_library(
        name = "host",
        srcs = ["options.cc"],
        deps = ["cpu", "rule", Label("//kernels/runtime")] + host_deps,
        alwayslink = True,
    )

"""libopkiln.so: all of the native code that does not touch Python's API."""

load("@rules_cc//cc:defs.bzl", "cc_binary")

visibility("//...")

def core_library(name, families, **kwargs):
    """Links the code that the Python module calls, and the host code of kernel families.

    Args:
      name: A path that ends in `libopkiln.so`.
      families: A C++ library with the `host` targets of the families.
      **kwargs: Attributes that all rules have.
    """
    cc_binary(
        name = name,
        additional_linker_inputs = ["//python/native:core.lds"],
        linkopts = [
            "-Wl,--version-script=$(location //python/native:core.lds)",
            "-Wl,-soname,libopkiln.so",
            "-Wl,--no-undefined",
            "-Wl,--strip-all",
        ],
        linkshared = True,
        deps = [
            families,
            "//kernels/all_reduce:engine",
            "//kernels/multi_tensor:engine",
            "//kernels/offload:host",
        ],
        **kwargs
    )

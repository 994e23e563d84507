"""Compiles a kernel source for each instruction set that kernels/runtime/cpu.cc chooses among."""

load("@rules_cc//cc:defs.bzl", "cc_library")
load("//toolchains:architecture.bzl", "target_macros")
load(":kernel_source.bzl", "KERNEL_COPTS", "kernel_source")

visibility("//toolchains/...")

_INSTRUCTION_SETS = {
    "avx512": ["-march=x86-64-v4", "-mprefer-vector-width=512"],
    "avx2": ["-march=x86-64-v3"],
    "baseline": ["-march=x86-64"],
}

def cpu_libraries(name, src, library, **kwargs):
    """Declares `<name>.<instruction set>`.

    Args:
      name: The stem of their names.
      src: The kernel source.
      library: The `cc_library` of the headers that `src` includes.
      **kwargs: For every rule.

    Returns:
      Their labels.
    """
    kernel_source(name, src, library, **kwargs)
    macros = target_macros(wave_size = 1, capabilities = [])
    for instruction_set, flags in _INSTRUCTION_SETS.items():
        cc_library(
            name = "{}.{}".format(name, instruction_set),
            srcs = [name + ".cc"],
            copts = KERNEL_COPTS + flags,
            local_defines = macros + ["OPKILN_INSTRUCTION_SET=" + instruction_set],
            deps = [name + ".source"],
            alwayslink = True,
            **kwargs
        )
    return ["{}.{}".format(name, instruction_set) for instruction_set in _INSTRUCTION_SETS]

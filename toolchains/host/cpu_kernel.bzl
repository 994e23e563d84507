"""Compiles a kernel source for each instruction set that kernels/runtime/cpu.cc chooses among."""

load("@rules_cc//cc:defs.bzl", "cc_library")
load("//toolchains:architecture.bzl", "target_macros")
load(":kernel_source.bzl", "KERNEL_COPTS", "kernel_source")

visibility("//...")

_INSTRUCTION_SETS = {
    "avx512": ["-march=x86-64-v4", "-mprefer-vector-width=512"],
    "avx2": ["-march=x86-64-v3"],
    "baseline": ["-march=x86-64"],
}

def cpu_kernel(name, src, hdrs = [], deps = []):
    """Compiles a family of kernels for each of the CPU's instruction sets, into one `cc_library`.

    Args:
      name: The library's name.
      src: The `.cu` file that defines the kernels. A `gpu_kernel` may have the same one.
      hdrs: Headers that `src` alone includes.
      deps: `cc_library` targets of further headers. kernels/portable is always there.
    """
    private = {"tags": ["manual"], "visibility": ["//visibility:private"]}
    library = name + ".headers"
    cc_library(name = library, hdrs = hdrs, deps = deps + [Label("//kernels/portable")], **private)
    kernel_source(name, src, library, **private)
    macros = target_macros(wave_size = 1, capabilities = [])
    for instruction_set, flags in _INSTRUCTION_SETS.items():
        cc_library(
            name = "{}.{}".format(name, instruction_set),
            srcs = [name + ".cc"],
            copts = KERNEL_COPTS + flags,
            local_defines = macros + [
                "OPKILN_INSTRUCTION_SET=" + instruction_set,
                # Of a function that is not inlined, the linker would keep one copy for all three.
                "opkiln=opkiln_for_" + instruction_set,
            ],
            implementation_deps = [name + ".source"],
            alwayslink = True,
            **private
        )
    cc_library(name = name, deps = ["{}.{}".format(name, each) for each in _INSTRUCTION_SETS])

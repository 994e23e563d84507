"""Compiles a kernel source for the host, where the mock device runs it."""

load("@rules_cc//cc:defs.bzl", "cc_binary")
load("@rules_cc//cc/common:cc_info.bzl", "CcInfo")
load("//toolchains:architecture.bzl", "target_macros")
load("//toolchains:private_target.bzl", "private_target_rule")
load(":kernel_source.bzl", "KERNEL_COPTS", "kernel_source")

visibility("//toolchains/...")

_COPTS = KERNEL_COPTS + [
    # Without these, fma() and each fp16 conversion are calls, and a step takes three times as long.
    "-mf16c",
    "-mfma",
]

_SANITIZERS = {
    # The executor supplies the handler, and turns it into an error from the launch.
    "plain": ["-fsanitize=alignment", "-fsanitize-minimal-runtime"],
    # Stack checks would need AddressSanitizer to be told of every switch between fibers.
    "asan": ["-fsanitize=address", "-mllvm=-asan-stack=0", "-gline-tables-only"],
}

_executor = private_target_rule(Label("//tests/mock_device/executor"), CcInfo)

def mock_libraries(name, src, family, library, visibility):
    """Declares `<family>.wave<32 or 64>.<plain or asan>.so`.

    Args:
      name: The filegroup of all four.
      src: The kernel source.
      family: The name of the kernel family.
      library: The `cc_library` of the headers that `src` includes.
      visibility: The filegroup's visibility.
    """
    private = {"tags": ["manual"], "testonly": True, "visibility": ["//visibility:private"]}
    kernel_source(name, src, library, **private)
    _executor(name = name + ".executor", **private)

    libraries = []
    for wave_size in [32, 64]:
        for variant, sanitizer in _SANITIZERS.items():
            libraries.append("{}.wave{}.{}.so".format(family, wave_size, variant))
            cc_binary(
                name = libraries[-1],
                srcs = [name + ".cc"],
                copts = _COPTS + sanitizer,
                linkshared = True,
                # With no optional capability, the code that stands in for each is what is tested.
                local_defines = ["OPKILN_MOCK_DEVICE"] + target_macros(wave_size, capabilities = []),
                deps = [name + ".source", name + ".executor"],
                **private
            )
    native.filegroup(name = name, srcs = libraries, **(private | {"visibility": visibility}))

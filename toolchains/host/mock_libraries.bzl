"""Compiles a kernel source for the host, where the mock device runs it."""

load("@rules_cc//cc:defs.bzl", "cc_binary")
load("@rules_cc//cc/common:cc_info.bzl", "CcInfo")
load("//toolchains:architecture.bzl", "TILE_CAPABILITIES", "kinds_of")
load("//toolchains:private_target.bzl", "private_target_rule")
load("//toolchains/cuda:architectures.bzl", "CUDA")
load("//toolchains/rocm:architectures.bzl", "ROCM")
load(":kernel_source.bzl", "KERNEL_COPTS", "kernel_source")

visibility("//...")

_COPTS = KERNEL_COPTS + [
    # Without these, fma() and each fp16 conversion are calls, and a step takes three times as long.
    "-mf16c",
    "-mfma",
]

# A GPU needs a tile's loops unrolled to keep it in registers. Here that would only slow the build.
_TILE_COPTS = ["-O2", "-fno-unroll-loops", "-mllvm=-pragma-unroll-threshold=0", "-Wno-pass-failed"]

_SANITIZERS = {
    # The executor supplies the handler, and turns it into an error from the launch.
    "plain": ["-fsanitize=alignment", "-fsanitize-minimal-runtime"],
    # Stack checks would need AddressSanitizer to be told of every switch between fibers.
    "asan": ["-fsanitize=address", "-mllvm=-asan-stack=0", "-gline-tables-only"],
}

_executor = private_target_rule(Label("//tests/mock_device/executor"), CcInfo)

def _file_name(family, wave_size, capabilities, variant):
    return ".".join([family, "wave{}".format(wave_size)] + list(capabilities[-1:]) + [variant, "so"])

def mock_library(libraries, family, architecture, variant):
    """Returns the library that stands for a family's code object on the mock device.

    Args:
      libraries: The files of `mock_libraries` targets, by their names.
      family: The name of the kernel family.
      architecture: A row of a vendor's table.
      variant: `plain` or `asan`.

    Returns:
      One of `libraries`.
    """
    capabilities = [name for name in architecture.capabilities if name in TILE_CAPABILITIES]
    with_tiles = _file_name(family, architecture.wave_size, capabilities, variant)
    return libraries.get(with_tiles) or libraries[_file_name(family, architecture.wave_size, [], variant)]

def mock_libraries(name, src, family, library, uses_tiles, visibility):
    """Declares `<family>.wave<32 or 64>[.<capability>].<plain or asan>.so`.

    Args:
      name: The filegroup of them all.
      src: The kernel source.
      family: The name of the kernel family.
      library: The `cc_library` of the headers that `src` includes.
      uses_tiles: If not, it gets no optional capability, so what stands in for each is tested.
      visibility: The filegroup's visibility.
    """
    private = {"tags": ["manual"], "testonly": True, "visibility": ["//visibility:private"]}
    kernel_source(name, src, library, **private)
    _executor(name = name + ".executor", **private)

    libraries = []
    for (wave_size, capabilities), macros in kinds_of(ROCM.architectures + CUDA.architectures, uses_tiles).items():
        for variant, sanitizer in _SANITIZERS.items():
            if uses_tiles and variant == "asan" and "gfx942" not in macros[0]:
                continue  # Sanitized tile kernels are slow to compile, and tests run only gfx942's.
            libraries.append(_file_name(family, wave_size, capabilities, variant))
            cc_binary(
                name = libraries[-1],
                srcs = [name + ".cc"],
                copts = _COPTS + sanitizer + (_TILE_COPTS if uses_tiles else []),
                linkshared = True,
                local_defines = macros,
                deps = [name + ".source", name + ".executor"],
                **private
            )
    native.filegroup(name = name, srcs = libraries, **(private | {"visibility": visibility}))

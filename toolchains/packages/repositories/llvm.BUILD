load(":defs.bzl", "GCC_DIRECTORY", "SYSROOT", "clang_toolchain")

package(default_visibility = ["//visibility:public"])

exports_files([
    "bin/clang",
    "bin/llvm-objdump",
    "lib/libclang_rt.asan-x86_64.so",
    "lib/libstdc++.so.6",
    "share/licenses/libstdc++/RUNTIME.LIBRARY.EXCEPTION",
])

# What LLVM's own programs load.
filegroup(
    name = "shared_libraries",
    srcs = glob([
        "lib/libLLVM.so.*",
        "lib/libclang-cpp.so.*",
        "lib/libgcc_s.so.*",
        "lib/libiconv.so.*",
        "lib/libicudata.so.*",
        "lib/libicuuc.so.*",
        "lib/libstdc++.so.*",
        "lib/libxml2.so.*",
        "lib/libz.so.*",
        "lib/libzstd.so.*",
    ]),
)

# Enough to compile and link code that uses no C or C++ library, as kernels do.
filegroup(
    name = "freestanding",
    srcs = [
        "bin/clang",
        "bin/clang-21",
        "bin/ld.lld",
        "bin/lld",
        ":shared_libraries",
    ] + glob(["lib/clang/*/include/**"]),
)

filegroup(
    name = "compiler_files",
    srcs = [":freestanding"] + glob([
        GCC_DIRECTORY + "/crtbegin.o",
        GCC_DIRECTORY + "/include/**",
        SYSROOT + "/usr/include/**",
    ]),
)

filegroup(
    name = "linker_files",
    srcs = [":freestanding"] + glob([
        GCC_DIRECTORY + "/*.a",
        GCC_DIRECTORY + "/*.o",
        SYSROOT + "/lib64/*.so*",
        SYSROOT + "/usr/lib64/*.a",
        SYSROOT + "/usr/lib64/*.o",
        SYSROOT + "/usr/lib64/*.so",
    ]),
)

filegroup(
    name = "sanitizer_runtimes",
    srcs = glob([
        "lib/clang/*/lib/*/libclang_rt.asan*.a*",
        "lib/clang/*/lib/*/libclang_rt.tsan*.a*",
    ]),
)

filegroup(
    name = "binary_tools",
    srcs = [
        "bin/llvm-ar",
        "bin/llvm-nm",
        "bin/llvm-objcopy",
        "bin/llvm-objdump",
        "bin/llvm-strip",
        ":shared_libraries",
    ],
)

clang_toolchain(
    name = "cc_toolchain",
    binary_tools = ":binary_tools",
    compiler_files = ":compiler_files",
    linker_files = ":linker_files",
)

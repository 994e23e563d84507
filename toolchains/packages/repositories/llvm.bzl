"""Clang for the host, against glibc 2.28 and a static libstdc++."""

load("@bazel_tools//tools/cpp:unix_cc_toolchain_config.bzl", "cc_toolchain_config")
load("@rules_cc//cc:defs.bzl", "cc_toolchain")

visibility("private")

_TRIPLE = "x86_64-conda-linux-gnu"
GCC_DIRECTORY = "lib/gcc/{}/16.2.0".format(_TRIPLE)  # As environments.json pins it.
SYSROOT = _TRIPLE + "/sysroot"

def clang_toolchain(name, compiler_files, linker_files, binary_tools):
    """Declares the toolchain. Tool paths are relative to a package, so this is called in @llvm.

    Args:
      name: The name of the `cc_toolchain`.
      compiler_files: What compiling reads.
      linker_files: What linking reads.
      binary_tools: The archiver and its kin.
    """
    root = native.package_relative_label(name).workspace_root
    driver_flags = [
        "--no-default-config",
        "-no-canonical-prefixes",
        "--target=" + _TRIPLE,
        "--gcc-install-dir={}/{}".format(root, GCC_DIRECTORY),
    ]
    cc_toolchain_config(
        name = name + "_config",
        abi_libc_version = "2.28",
        abi_version = "itanium",
        builtin_sysroot = "{}/{}".format(root, SYSROOT),
        compile_flags = driver_flags + ["-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"],
        compiler = "clang",
        cpu = "k8",
        cxx_flags = ["-std=c++20"],
        dbg_compile_flags = ["-g"],
        host_system_name = _TRIPLE,
        # The process already holds torch's libstdc++, of any age. Ours stays private.
        link_flags = driver_flags + [
            "-fuse-ld=lld",
            "-static-libgcc",
            "-Wl,--exclude-libs,libstdc++.a:libgcc.a:libgcc_eh.a",
            "-Wl,-z,relro,-z,now",
        ],
        link_libs = ["-l:libstdc++.a", "-lm"],
        opt_compile_flags = ["-O2", "-DNDEBUG", "-ffunction-sections", "-fdata-sections"],
        opt_link_flags = ["-Wl,--gc-sections"],
        supports_start_end_lib = True,
        target_libc = "glibc",
        target_system_name = _TRIPLE,
        tool_paths = {
            "ar": "bin/llvm-ar",
            "cpp": "bin/clang-cpp",
            "gcc": "bin/clang",
            "gcov": "bin/llvm-profdata",
            "ld": "bin/ld.lld",
            "llvm-cov": "bin/llvm-cov",
            "nm": "bin/llvm-nm",
            "objcopy": "bin/llvm-objcopy",
            "objdump": "bin/llvm-objdump",
            "strip": "bin/llvm-strip",
        },
        toolchain_identifier = "opkiln-clang",
    )
    native.filegroup(name = name + "_files", srcs = [compiler_files, linker_files, binary_tools])
    cc_toolchain(
        name = name,
        all_files = name + "_files",
        ar_files = binary_tools,
        compiler_files = compiler_files,
        dwp_files = binary_tools,
        linker_files = linker_files,
        objcopy_files = binary_tools,
        strip_files = binary_tools,
        toolchain_config = name + "_config",
    )

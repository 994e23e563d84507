"""Clang as the compiler for AMD GPUs. It needs ROCm's math library and nothing else of ROCm."""

load("//toolchains:architecture.bzl", "architectures_flag_rule")
load("//toolchains:code_objects.bzl", "code_objects_rule", "gpu_toolchain_info")
load(":architectures.bzl", "ROCM")

visibility("//toolchains/...")

def _rocm_toolchain_impl(ctx):
    return gpu_toolchain_info(
        compiler = ctx.file.clang,
        files = depset(ctx.files.clang_files + ctx.files.device_libraries),
        architecture_format = "--offload-arch=%s",
        arguments = [
            "--no-default-config",
            "-no-canonical-prefixes",
            "-xhip",
            "--cuda-device-only",
            "--no-gpu-bundle-output",
            "-nogpuinc",
            "-nostdlibinc",
            # Given a path, clang looks for no ROCm on this machine.
            "--rocm-path=" + ctx.files.device_libraries[0].owner.workspace_root,
            "--rocm-device-lib-path=" + ctx.files.device_libraries[0].dirname,
            # Clang's default, version 6, is unreadable to runtimes before ROCm 6.3.
            "-mcode-object-version=5",
            # The default id is a hash of the source's absolute path.
            "-fuse-cuid=none",
            "-std=c++20",
            "-O3",
            # When a lambda captures a large variable that is built in the caller's place for the
            # result, clang 21 stores its 32-bit scratch address and reads back 64 bits.
            "-fno-elide-constructors",
            # On gfx1100 to gfx1103, clang 21 keeps two 16-bit values in a register and waits for
            # each apart. But a load into one half can disturb the other (LLVM's change 157795).
            "-Xclang=-target-feature",
            "-Xclang=-real-true16",
            # Kernels fuse by calling fma(), so that every target rounds at the same places.
            "-ffp-contract=off",
            "-Wall",
            "-Wextra",
            "-Werror",
        ],
    )

rocm_toolchain = rule(
    implementation = _rocm_toolchain_impl,
    attrs = {
        "clang": attr.label(mandatory = True, allow_single_file = True, cfg = "exec"),
        "clang_files": attr.label(mandatory = True, cfg = "exec"),
        "device_libraries": attr.label(mandatory = True),
    },
)

gfx_flag = architectures_flag_rule(ROCM)
rocm_code_objects = code_objects_rule(ROCM)

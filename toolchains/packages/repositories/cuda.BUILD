package(default_visibility = ["//visibility:public"])

exports_files([
    "bin/nvcc",
    "bin/x86_64-conda-linux-gnu-g++",
    "licenses/cuda-nvvm-impl/LICENSE",
])

# nvcc preprocesses with the host compiler even for device code alone, so GCC's headers are here.
filegroup(
    name = "compiler_files",
    srcs = [
        "bin/cudafe++",
        "bin/nvcc.profile",
        "bin/ptxas",
    ] + glob(
        [
            "lib/gcc/*/*/include/**",
            "lib/gcc/*/*/specs",
            "lib/libgcc_s.so.*",
            "lib/libz*.so.*",
            "libexec/gcc/*/*/cc1",
            "libexec/gcc/*/*/cc1plus",
            "targets/x86_64-linux/include/**/*.h",
            "targets/x86_64-linux/include/**/*.hpp",
            "targets/x86_64-linux/include/nv/**",
            "targets/x86_64-linux/nvvm/bin/*",
            "targets/x86_64-linux/nvvm/libdevice/*",
            "x86_64-conda-linux-gnu/sysroot/usr/include/**",
        ],
        exclude = [
            "targets/x86_64-linux/include/cub/**",
            "targets/x86_64-linux/include/cuda/**",
            "targets/x86_64-linux/include/thrust/**",
        ],
    ),
)

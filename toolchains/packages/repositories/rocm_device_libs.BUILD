package(default_visibility = ["//visibility:public"])

filegroup(
    name = "bitcode",
    srcs = glob(["lib/amdgcn/bitcode/*.bc"]),
)

exports_files(["share/doc/ROCm-Device-Libs/LICENSE.TXT"])

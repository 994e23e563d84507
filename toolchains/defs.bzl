"""All the Starlark that other projects may load. docs/kernels.md describes it."""

load(":gpu_kernel.bzl", _gpu_kernel = "gpu_kernel")
load(":kernel_test.bzl", _gpu_kernel_test = "gpu_kernel_test")

visibility("public")

gpu_kernel = _gpu_kernel
gpu_kernel_test = _gpu_kernel_test

load("@rules_python//python:defs.bzl", "py_library")

py_library(
    name = "kernel_test_packages",
    data = ["site-packages"],
    imports = ["site-packages"],
    visibility = ["//visibility:public"],
)

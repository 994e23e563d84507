load("@rules_python//python:defs.bzl", "py_library")

py_library(
    name = "kernel_test_packages",
    # The rest holds the path that it was installed at, which would be in every test's cache key.
    data = glob(
        [
            "site-packages/**/*.py",
            "site-packages/**/*.so",
            "site-packages/*/METADATA",
        ],
        exclude = ["site-packages/bin/**"],
    ),
    imports = ["site-packages"],
    visibility = ["//visibility:public"],
)

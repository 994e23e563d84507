load("@rules_python//python:defs.bzl", "py_library")

# Tens of thousands of files travel as one link to their directory. Bazel does not look inside it,
# so a hash of the lock rides along to rerun tests when a version changes.
py_library(
    name = "pypi",
    data = [
        "site-packages",
        "version",
    ],
    imports = ["site-packages"],
    visibility = ["//visibility:public"],
)

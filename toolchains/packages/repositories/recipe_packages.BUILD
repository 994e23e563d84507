load("@rules_python//python:defs.bzl", "py_library")

# What docs/recipes.md imports beyond @pypi. Bazel does not look inside the linked directory, so
# `version` holds a hash of the lock, which reruns tests when a version changes.
py_library(
    name = "recipe_packages",
    data = [
        "site-packages",
        "version",
    ],
    imports = ["site-packages"],
    visibility = ["//visibility:public"],
)

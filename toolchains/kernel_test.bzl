"""A test of kernels alone, which needs neither torch nor the wheel."""

load("@bazel_skylib//rules:write_file.bzl", "write_file")
load("@rules_python//python:defs.bzl", "PyInfo", "py_test")
load(":private_target.bzl", "private_target_rule")

visibility("private")

_runner = private_target_rule(Label("//tests/mock_device:kernel_tests"), PyInfo)

def gpu_kernel_test(name, src, kernels, deps = [], data = [], **kwargs):
    """Runs a pytest file, whose `gpu` fixture is a mock gfx1100, gfx942 and sm_90 in turn.

    Args:
      name: The test's name.
      src: The pytest file.
      kernels: The `gpu_kernel` targets that it launches.
      deps: `py_library` targets that it imports.
      data: Files that it reads.
      **kwargs: Attributes that all tests have, such as `size`.
    """
    private = {"tags": ["manual"], "testonly": True, "visibility": ["//visibility:private"]}
    main = name + ".main.py"
    write_file(
        name = name + ".main",
        out = main,
        content = ["from mock_device.kernel_tests import main", "main()", ""],
        **private
    )
    _runner(name = name + ".runner", **private)
    built = [
        str(native.package_relative_label(kernel)) + suffix
        for kernel in kernels
        for suffix in [".all", ".mock"]
    ]
    py_test(
        name = name,
        srcs = [main, src],
        args = ["$(rootpath {})".format(src)] + kwargs.pop("args", []),
        data = data + built,
        env = kwargs.pop("env", {}) | {
            "OPKILN_KERNEL_FILES": " ".join(["$(rootpaths {})".format(each) for each in built]),
        },
        main = main,
        deps = [name + ".runner"] + deps,
        **kwargs
    )

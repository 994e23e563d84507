"""The two kinds of test. Both run `<name>.py` with pytest, against the contents of the wheel."""

load("@rules_cc//cc:defs.bzl", "cc_binary")
load("@rules_python//python:defs.bzl", "py_test")

visibility("//tests/...")

_USUAL_GPUS = {"wave32": "gfx1100", "wave64": "gfx942", "cuda": "sm_90"}

# With the usual ones, these have every way of multiplying tiles.
_OTHER_GPUS = ["gfx906", "gfx908", "gfx1030", "gfx1201", "sm_70", "sm_75"]
MATRIX_FAMILIES = _USUAL_GPUS.keys() + _OTHER_GPUS

# Without tiles, the kernels that the mock runs for NVIDIA are those of the first.
WAVES = ["wave32", "wave64"]

_ASAN_LIBRARIES = ["@llvm//:lib/libclang_rt.asan-x86_64.so", "@llvm//:lib/libstdc++.so.6"]

def _pytest(name, src, args = [], deps = [], size = "medium", tags = [], **kwargs):
    py_test(
        name = name,
        size = size,
        srcs = [src, "//tests:pytest_main.py"],
        args = ["$(rootpath {})".format(src)] + args,
        main = "//tests:pytest_main.py",
        tags = tags + ["no-remote-exec"],  # torch is a link, which would not travel to a worker.
        deps = ["//tests:support"] + deps,
        **kwargs
    )

def host_test(name, **kwargs):
    """A test that needs no GPU, or that sets up mock ones for itself."""
    _pytest(name, name + ".py", deps = ["//tests/mock_device"], **kwargs)

def device_test(name, kernels = [], data = [], mocks = _USUAL_GPUS.keys(), asan = False):
    """A test that takes the `gpu` fixture, and runs on each mock, on a real GPU and in the bundle.

    Args:
      name: The file's name, without `.py`. Add `<name>.files` to //tests:bundle.
      kernels: `gpu_kernel` targets of the test's own.
      data: Other files that it reads.
      mocks: What to run it on: `wave32`, `wave64`, `cuda`, or architectures by name.
      asan: Whether to run it under AddressSanitizer too.
    """
    src = name + ".py"
    mock_data = data + [each + suffix for each in kernels for suffix in [".all", ".mock"]]
    for mock in mocks:
        _pytest(
            "{}_{}".format(name, mock),
            src,
            args = ["--device=" + _USUAL_GPUS.get(mock, mock)],
            data = mock_data,
            deps = ["//tests/mock_device"],
        )
    if asan:
        _pytest(
            name + "_asan",
            src,
            args = ["--device=" + _USUAL_GPUS["wave64"]],
            data = mock_data + _ASAN_LIBRARIES,
            deps = ["//tests/mock_device"],
            env = {"OPKILN_TEST_MODE": "asan"},
        )

    native.filegroup(
        name = name + ".files",
        testonly = True,
        srcs = [src] + data + [each + ".all" for each in kernels],
        visibility = ["//tests:__pkg__"],
    )
    _pytest(
        name + "_device",
        src,
        data = [name + ".files"],
        env = {"OPKILN_TEST_MODE": "device", "OPKILN_DEVICE_PYTHON": "$(DEVICE_PYTHON)"},
        # Unsandboxed, one at a time, and never cached.
        tags = ["device", "local", "exclusive", "external"],
        toolchains = ["//tests:device_python"],
    )

def sanitized_programs(name, srcs, deps):
    """Declares `<name>.address` and `<name>.thread`, and `<name>` for both.

    Args:
      name: The name of the filegroup.
      srcs: All that is compiled with the sanitizer, the product's sources too.
      deps: Their headers.
    """
    sanitizers = ["address", "thread"]
    for sanitizer in sanitizers:
        cc_binary(
            name = "{}.{}".format(name, sanitizer),
            testonly = True,
            srcs = srcs,
            additional_linker_inputs = ["@llvm//:sanitizer_runtimes"],
            copts = ["-fsanitize=" + sanitizer, "-fno-sanitize-ignorelist", "-gline-tables-only"],
            linkopts = ["-fsanitize=" + sanitizer],
            deps = deps,
        )
    programs = ["{}.{}".format(name, sanitizer) for sanitizer in sanitizers]
    native.filegroup(name = name, testonly = True, srcs = programs)

def _device_python_flag_impl(ctx):
    return platform_common.TemplateVariableInfo({"DEVICE_PYTHON": ctx.build_setting_value})

device_python_flag = rule(
    implementation = _device_python_flag_impl,
    build_setting = config.string(flag = True),
)

def _bundle_impl(ctx):
    archive = ctx.actions.declare_file(ctx.label.name + ".tar.gz")
    arguments = ctx.actions.args()
    arguments.add(archive)
    arguments.add(ctx.file.wheel.path)
    for file in ctx.files.srcs:
        arguments.add_all([file.short_path, file])
    ctx.actions.run(
        arguments = [arguments],
        executable = ctx.executable._writer,
        inputs = ctx.files.srcs + [ctx.file.wheel],
        mnemonic = "TestBundle",
        outputs = [archive],
    )
    return DefaultInfo(files = depset([archive]))

bundle = rule(
    doc = "An archive of the wheel and of `srcs` under their paths in the repository.",
    implementation = _bundle_impl,
    attrs = {
        "srcs": attr.label_list(allow_files = True),
        "wheel": attr.label(allow_single_file = True),
        "_writer": attr.label(default = "//tools:bundle", executable = True, cfg = "exec"),
    },
)

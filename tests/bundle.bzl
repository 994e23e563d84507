"""The archive of a wheel and every device test, for a GPU machine without Bazel."""

load("//toolchains:code_objects.bzl", "architecture_of")
load("//tools/wheel:defs.bzl", "WheelInfo")
load(":architectures.bzl", "TABLE")
load(":package.bzl", "OwnKernelsInfo")

visibility("//tests/...")

_TestFilesInfo = provider("What device tests consist of, apart from opkiln.", fields = ["files"])

def _test_files_impl(_target, ctx):
    if ctx.rule.kind == "test_suite":
        tests = ctx.rule.attr.tests + ctx.rule.attr._implicit_tests
        return _TestFilesInfo(files = depset(transitive = [each[_TestFilesInfo].files for each in tests]))
    (package,) = [each for each in ctx.rule.attr.data if OwnKernelsInfo in each]
    test_files = ctx.rule.files.srcs[:-1]  # The last source is the launcher, which only Bazel needs.
    return _TestFilesInfo(files = depset(test_files + ctx.rule.files.data + package[OwnKernelsInfo].code_objects))

_test_files = aspect(implementation = _test_files_impl, attr_aspects = ["tests", "_implicit_tests"])

def _bundle_impl(ctx):
    left_out = [name for name in TABLE if name not in ctx.attr.wheel[WheelInfo].architectures]
    found = depset(ctx.files.srcs, transitive = [each[_TestFilesInfo].files for each in ctx.attr.suites])
    files = [file for file in found.to_list() if architecture_of(file) not in left_out]

    archive = ctx.actions.declare_file(ctx.label.name + ".tar.gz")
    arguments = ctx.actions.args()
    arguments.add(archive)
    arguments.add(ctx.file.wheel.path)
    for file in files:
        arguments.add_all([file.short_path, file])
    ctx.actions.run(
        arguments = [arguments],
        executable = ctx.executable._writer,
        inputs = files + [ctx.file.wheel],
        mnemonic = "TestBundle",
        outputs = [archive],
    )
    return DefaultInfo(files = depset([archive]))

bundle = rule(
    doc = "An archive of the wheel, `srcs` and the tests' files, under their paths in the repository.",
    implementation = _bundle_impl,
    attrs = {
        "srcs": attr.label_list(allow_files = True),
        "suites": attr.label_list(aspects = [_test_files]),
        "wheel": attr.label(allow_single_file = True, providers = [WheelInfo]),
        "_writer": attr.label(default = "//tools:bundle", executable = True, cfg = "exec"),
    },
)

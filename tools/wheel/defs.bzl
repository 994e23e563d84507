"""Puts Python sources, native modules and code objects together as a wheel."""

load("@bazel_skylib//lib:paths.bzl", "paths")
load("@rules_python//python:packaging.bzl", "py_wheel")
load("//toolchains:architecture.bzl", "SelectionInfo", "selections")
load("//toolchains:code_objects.bzl", "architecture_of")
load("//toolchains/cuda:architectures.bzl", "CUDA")
load("//toolchains/packages:extension.bzl", "PYTHON_VERSIONS")
load("//toolchains/rocm:architectures.bzl", "ROCM")
load(":built_files.bzl", "BUILT_FILES_ATTRS", "built_files")

visibility("//...")

WheelInfo = provider("What a wheel has code for.", fields = ["architectures"])

_SUMMARY = "Precompiled training kernels for AMD and NVIDIA GPUs, for PyTorch, transformers and DeepSpeed"
_VENDORS = [ROCM, CUDA]
_MOST_NAMES_IN_VERSION = 8  # A file's name has 255 bytes.

# The licences of others' code that is compiled in. NOTICE says what each covers.
_NOTICES = {
    "//tools/wheel:NOTICE": "licenses/NOTICE",
    "@llvm//:share/licenses/libstdc++/RUNTIME.LIBRARY.EXCEPTION": "licenses/gcc-runtime.txt",
    "@pybind11//:licenses/pybind11-global/LICENSE": "licenses/pybind11.txt",
    "@python//:licenses/python/LICENSE": "licenses/cpython.txt",
}
_VENDOR_NOTICES = {
    "cuda": {"@cuda//:licenses/cuda-nvvm-impl/LICENSE": "licenses/cuda.txt"},
    "rocm": {"@rocm_device_libs//:share/doc/ROCm-Device-Libs/LICENSE.TXT": "licenses/rocm-device-libs.txt"},
}

def _if_enabled(vendor, value, nothing, follows_flags):
    """Behind a select, a vendor's packages are not even fetched without its --config."""
    return select({
        "//toolchains/{}:is_enabled".format(vendor): value,
        "//conditions:default": nothing if follows_flags else value,
    })

def local_version(selections):
    """Tells a narrowed wheel from the whole one.

    Args:
      selections: A `SelectionInfo` for each vendor.

    Returns:
      The version's suffix, such as `+rocm.gfx1100`.
    """
    if all([not each.narrowed for each in selections]):
        return ""
    parts = []
    for each in selections:
        if each.names:
            parts.append(each.vendor)
        if each.narrowed and len(each.names) > _MOST_NAMES_IN_VERSION:
            parts.append("{}archs.x{}".format(len(each.names), "%x" % abs(hash(str(each.names)))))
        elif each.narrowed:
            parts += [name.replace("_", "") for name in each.names]
    return "+" + ".".join(parts or ["host"])

def _contents_impl(ctx):
    asked_for = selections(ctx.attr.flags)
    version = ctx.attr.release + local_version(asked_for)
    architectures = ctx.attr.architectures + [name for each in asked_for for name in each.names]
    code_objects = [file for file in ctx.files.code_objects if architecture_of(file) in architectures]

    placed = []
    for path, file in built_files(ctx, version, ctx.files.native, code_objects).items():
        placed.append(ctx.actions.declare_file("{}/{}".format(ctx.label.name, path)))
        ctx.actions.symlink(output = placed[-1], target_file = file)
    return [
        DefaultInfo(files = depset(placed)),
        platform_common.TemplateVariableInfo({"VERSION": version}),
        WheelInfo(architectures = architectures),
    ]

_contents = rule(
    doc = "The built files under their paths in the wheel, and the wheel's version as $(VERSION).",
    implementation = _contents_impl,
    attrs = BUILT_FILES_ATTRS | {
        "architectures": attr.string_list(),
        "code_objects": attr.label_list(),
        "flags": attr.label_list(providers = [SelectionInfo]),
        "native": attr.label(default = "//python/native"),
        "release": attr.string(mandatory = True),
    },
)

def _finished_wheel_impl(ctx):
    directory = ctx.actions.declare_directory(ctx.label.name)
    ctx.actions.run(
        arguments = [ctx.file.draft.path, ctx.attr.tag, _SUMMARY, directory.path],
        executable = ctx.executable._finish,
        inputs = [ctx.file.draft],
        mnemonic = "FinishWheel",
        outputs = [directory],
    )
    return [DefaultInfo(files = depset([directory])), ctx.attr.contents[WheelInfo]]

_finished_wheel = rule(
    doc = "A directory that holds the wheel.",
    implementation = _finished_wheel_impl,
    attrs = {
        "contents": attr.label(providers = [WheelInfo]),
        "draft": attr.label(allow_single_file = [".whl"]),
        "tag": attr.string(mandatory = True),
        "_finish": attr.label(default = "//tools/wheel:finish", executable = True, cfg = "exec"),
    },
)

def opkiln_wheel(name, architectures = [], readme = "//:README.md", **kwargs):
    """Declares the wheel.

    Args:
      name: The directory that will hold it.
      architectures: What to build it for, in place of what --config, --gfx and --sm ask.
      readme: The description that a package index shows.
      **kwargs: Attributes that all rules have.
    """
    private = {"tags": ["manual"], "visibility": ["//visibility:private"]}
    contents = name + ".contents"
    flags = ["//toolchains/{}:architectures".format(vendor.name) for vendor in _VENDORS]
    code_objects, notices = [], _NOTICES
    for vendor, notice in _VENDOR_NOTICES.items():
        code_objects += _if_enabled(vendor, ["//kernels:" + vendor], [], not architectures)
        notices = notices | _if_enabled(vendor, notice, {}, not architectures)
    _contents(
        name = contents,
        architectures = architectures,
        code_objects = code_objects,
        flags = [] if architectures else flags,
        release = native.module_version(),
        **private
    )

    interpreters = ".".join(["cp" + version for version in PYTHON_VERSIONS])
    platform = "manylinux_2_28_x86_64"  # The glibc of the toolchain's sysroot.
    py_wheel(
        name = name + ".draft",
        abi = interpreters,
        console_scripts = {"opkiln": "opkiln.cli._main:main"},
        description_file = readme,
        distribution = "opkiln",
        extra_distinfo_files = notices,
        extra_requires = {"chart": ["matplotlib>=3.6"], "torch": ["torch>=2.4"]},
        platform = platform,
        python_requires = ">=3.10",
        python_tag = interpreters,
        requires = ["absl-py>=2.0"],
        strip_path_prefixes = ["python/", paths.join(native.package_name(), contents) + "/"],
        toolchains = [contents],
        version = "$(VERSION)",
        deps = [contents, "//python:sources"],
        **private
    )
    _finished_wheel(
        name = name,
        contents = contents,
        draft = name + ".draft",
        tag = "-".join([interpreters, interpreters, platform]),
        **kwargs
    )

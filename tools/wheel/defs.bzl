"""Puts Python sources, native modules and code objects together as a wheel."""

load("@bazel_skylib//lib:paths.bzl", "paths")
load("@rules_python//python:packaging.bzl", "py_wheel")
load("//kernels:families.bzl", "FAMILIES")
load("//toolchains:architecture.bzl", "SelectionInfo")
load("//toolchains/cuda:architectures.bzl", "CUDA")
load("//toolchains/packages:extension.bzl", "PYTHON_VERSIONS")
load("//toolchains/rocm:architectures.bzl", "ROCM")

visibility("//...")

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

def _notices(every_architecture):
    notices = _NOTICES
    for vendor, notice in _VENDOR_NOTICES.items():
        notices = notices | select({
            "//toolchains/{}:is_enabled".format(vendor): notice,
            "//conditions:default": notice if every_architecture else {},
        })
    return notices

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
    version = ctx.attr.release + local_version([flag[SelectionInfo] for flag in ctx.attr.flags])

    def place(file, path):
        placed = ctx.actions.declare_file("{}/opkiln/{}".format(ctx.label.name, path))
        ctx.actions.symlink(output = placed, target_file = file)
        return placed

    native_files = [place(file, file.basename) for file in ctx.files.native]
    code_objects = [
        place(file, "/".join(["_code"] + file.path.split("/")[-2:]))
        for file in ctx.files.code_objects
    ]
    table = {
        each.name: {
            "capabilities": each.capabilities,
            "cards": each.cards,
            "flag": vendor.flag,
            "vendor": vendor.name,
            "wave_size": each.wave_size,
        }
        for vendor in _VENDORS
        for each in vendor.architectures
    }
    manifest = ctx.actions.declare_file(ctx.label.name + "/opkiln/_code/manifest.json")
    ctx.actions.run(
        arguments = [manifest.path, version, json.encode(table.items())] + [file.path for file in code_objects],
        executable = ctx.executable._manifest,
        inputs = code_objects,
        mnemonic = "CodeManifest",
        outputs = [manifest],
    )
    return [
        DefaultInfo(files = depset(native_files + code_objects + [manifest])),
        platform_common.TemplateVariableInfo({"VERSION": version}),
    ]

_contents = rule(
    doc = "The built files under their paths in the wheel, and the wheel's version as $(VERSION).",
    implementation = _contents_impl,
    attrs = {
        "code_objects": attr.label_list(),
        "flags": attr.label_list(providers = [SelectionInfo]),
        "native": attr.label(default = "//python/native"),
        "release": attr.string(mandatory = True),
        "_manifest": attr.label(default = "//tools/wheel:manifest", executable = True, cfg = "exec"),
    },
)

def _finished_wheel_impl(ctx):
    directory = ctx.actions.declare_directory(ctx.label.name)
    unpacked = ctx.actions.declare_directory(ctx.label.name + ".unpacked")
    ctx.actions.run(
        arguments = [ctx.file.draft.path, ctx.attr.tag, directory.path, unpacked.path],
        executable = ctx.executable._finish,
        inputs = [ctx.file.draft],
        mnemonic = "FinishWheel",
        outputs = [directory, unpacked],
    )
    return [DefaultInfo(files = depset([directory])), OutputGroupInfo(unpacked = [unpacked])]

_finished_wheel = rule(
    doc = "A directory that holds the wheel. The output group `unpacked` has its contents.",
    implementation = _finished_wheel_impl,
    attrs = {
        "draft": attr.label(allow_single_file = [".whl"]),
        "tag": attr.string(mandatory = True),
        "_finish": attr.label(default = "//tools/wheel:finish", executable = True, cfg = "exec"),
    },
)

def opkiln_wheel(name, every_architecture = False, **kwargs):
    """Declares the wheel.

    Args:
      name: The directory that will hold it.
      every_architecture: Whether to ignore --config, --gfx and --sm.
      **kwargs: Attributes that all rules have.
    """
    private = {"tags": ["manual"], "visibility": ["//visibility:private"]}
    contents = name + ".contents"
    flags = ["//toolchains/{}:architectures".format(vendor.name) for vendor in _VENDORS]
    _contents(
        name = contents,
        code_objects = [family + (".all" if every_architecture else "") for family in FAMILIES],
        flags = [] if every_architecture else flags,
        release = native.module_version(),
        **private
    )

    interpreters = ".".join(["cp" + version for version in PYTHON_VERSIONS])
    platform = "manylinux_2_28_x86_64"  # The glibc of the toolchain's sysroot.
    py_wheel(
        name = name + ".draft",
        abi = interpreters,
        console_scripts = {"opkiln": "opkiln.cli._main:main"},
        description_file = "//:README.md",
        distribution = "opkiln",
        extra_distinfo_files = _notices(every_architecture),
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
        draft = name + ".draft",
        tag = "-".join([interpreters, interpreters, platform]),
        **kwargs
    )

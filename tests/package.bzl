"""Lays out as much of the `opkiln` package as one test uses, so that no other edit reruns it."""

load("@rules_cc//cc/common:cc_common.bzl", "cc_common")
load("@rules_cc//cc/common:cc_info.bzl", "CcInfo")
load("//python/native:defs.bzl", "core_library")
load("//toolchains:architecture.bzl", "SelectionInfo")
load("//toolchains:code_objects.bzl", "architecture_of")
load("//toolchains/host:mock_libraries.bzl", "mock_library")
load("//tools/wheel:built_files.bzl", "BUILT_FILES_ATTRS", "built_files")
load(":architectures.bzl", "TABLE")
load(":parts.bzl", "EVERYTHING", "has", "part_of", "with_needs")

visibility("//tests/...")

OwnKernelsInfo = provider("A test's own kernels, for every architecture.", fields = ["code_objects"])

_PRIVATE = {"tags": ["manual"], "testonly": True, "visibility": ["//visibility:private"]}

_VENDORS = ["cuda", "rocm"]
_FLAGS = ["//toolchains/{}:architectures".format(vendor) for vendor in _VENDORS]

def _flagged_vendors_impl(ctx):
    selections = [flag[SelectionInfo] for flag in ctx.attr._flags]
    return config_common.FeatureFlagInfo(value = " ".join([each.vendor for each in selections if each.flagged]))

flagged_vendors = rule(
    doc = "Lets a config_setting ask which of --gfx and --sm are given, whatever they name.",
    implementation = _flagged_vendors_impl,
    attrs = {"_flags": attr.label_list(default = _FLAGS)},
)

def _family_of(file):
    return file.basename.partition(".")[0]

_HostsInfo = provider("The `CcInfo` of each family's host code.", fields = ["by_family"])

def _hosts_impl(_target, ctx):
    return _HostsInfo(by_family = {
        each.label.package.removeprefix("kernels/"): each[CcInfo]
        for each in ctx.rule.attr.deps
    })

_hosts = aspect(implementation = _hosts_impl)

def _chosen_hosts_impl(ctx):
    hosts = ctx.attr._all[_HostsInfo].by_family
    return cc_common.merge_cc_infos(cc_infos = [hosts[name] for name in hosts if has(ctx.attr.parts, name)])

_chosen_hosts = rule(
    doc = "As much of //kernels:host as belongs to `parts`.",
    implementation = _chosen_hosts_impl,
    attrs = {
        "parts": attr.string_list(),
        "_all": attr.label(default = "//kernels:host", aspects = [_hosts]),
    },
)

def _python(ctx):
    """Returns the sources of the parts, and stand-ins for the op families and adapters left out."""
    sources, stand_ins = [], {}
    for file in ctx.files._sources:
        part = part_of(file)
        if has(ctx.attr.parts, part):
            sources.append(file)
        elif part == "attention/api":
            if has(ctx.attr.parts, "attention"):
                stand_ins[file.short_path.removeprefix("python/")] = ctx.file._absent_part
        elif file.short_path.startswith("python/opkiln/ops/"):
            stand_ins["opkiln/ops/_{}.py".format(part)] = ctx.file._absent_part
        elif part.startswith("deepspeed/") and "deepspeed" in ctx.attr.parts:
            stand_ins["opkiln/{}.py".format(part.replace("/", "/_ops/"))] = ctx.file._absent_part
    return sources, stand_ins

def _package_impl(ctx):
    libraries = {file.basename: file for file in ctx.files._mocks + ctx.files.own_mocks}
    known = [EVERYTHING] + [part_of(file) for file in ctx.files._sources] + [_family_of(file) for file in ctx.files._mocks]
    for part in ctx.attr.parts + ctx.attr.loads:
        if part.removeprefix("-") not in known:
            fail("opkiln has no part named {}; tests/parts.bzl says what a part is.".format(part))

    architectures = ctx.attr.architectures
    if ctx.attr.flags:
        architectures = [name for flag in ctx.attr.flags for name in flag[SelectionInfo].flagged] or TABLE.keys()
    code_objects, own = [
        [file for file in files if architecture_of(file) in architectures]
        for files in (ctx.files.code_objects, ctx.files.own_code_objects)
    ]
    launched = [file for file in code_objects if has(ctx.attr.parts, _family_of(file))]

    # The hook serves an op only if all of its code objects are there, even those of a part left out.
    read = ctx.attr.loads + [part for part in ctx.attr.parts if part != EVERYTHING and not part.startswith("-")]
    loaded = [file for file in code_objects if has(ctx.attr.parts, _family_of(file)) or has(read, _family_of(file))]
    mocks = [
        mock_library(libraries, _family_of(file), TABLE[architecture_of(file)], variant)
        for file in launched + own
        for variant in ctx.attr.variants
    ]

    shipped = {(architecture_of(file), _family_of(file)): None for file in loaded}
    listings = [file for file in ctx.files.listings if (architecture_of(file), _family_of(file)) in shipped]

    sources, stand_ins = _python(ctx)
    placed = stand_ins | built_files(ctx, ctx.attr.version, [ctx.file.core] + ctx.files.modules, loaded)
    runfiles = ctx.runfiles(
        files = sources + own + mocks + listings,
        symlinks = {"python/" + path: file for path, file in placed.items()},
    )
    return [DefaultInfo(runfiles = runfiles), OwnKernelsInfo(code_objects = ctx.files.own_code_objects)]

_package = rule(
    implementation = _package_impl,
    attrs = BUILT_FILES_ATTRS | {
        "architectures": attr.string_list(),
        "code_objects": attr.label_list(),
        "core": attr.label(allow_single_file = True),
        "flags": attr.label_list(providers = [SelectionInfo]),
        "listings": attr.label_list(),
        "loads": attr.string_list(),
        "modules": attr.label(allow_files = True),
        "own_code_objects": attr.label_list(),
        "own_mocks": attr.label_list(),
        "parts": attr.string_list(),
        "variants": attr.string_list(),
        "version": attr.string(),
        "_absent_part": attr.label(default = "//tests:absent_part.py", allow_single_file = True),
        "_mocks": attr.label(default = "//kernels:mock"),
        "_sources": attr.label(default = "//python:sources"),
    },
)

def _core_library(parts):
    """Returns a libopkiln.so with the host code of these parts. Tests in one folder share them."""
    name = "core.{}".format(hash(" ".join(parts)))
    if not native.existing_rule(name):
        _chosen_hosts(name = name, parts = parts, **_PRIVATE)
        core_library(name = name + "/libopkiln.so", families = name, **_PRIVATE)
    return name + "/libopkiln.so"

def opkiln_package(name, uses, architectures = None, loads = [], kernels = [], variants = ["plain"], any_python = False):
    """Declares runfiles that hold `python/opkiln`, as an install would lay it out.

    Args:
      name: What to put in a test's `data`, beside //python:on_path in its `deps`.
      uses: The parts to take, as parts.bzl names them.
      architectures: What to compile them for. By default that is what --gfx and --sm name or,
        without either, every architecture.
      loads: Further families, whose code objects are read or loaded but never launched.
      kernels: `gpu_kernel` targets of the test's own.
      variants: The builds that the mock device may run: `plain`, `asan`, both or neither. With
        neither, it gets the disassembly of the named `architectures` for the interpreter.
      any_python: Whether it must import under every supported CPython, and not only under Bazel's.
    """
    parts = with_needs(uses)
    code_objects = []
    for vendor in _VENDORS:
        if architectures == None:
            code_objects += select({"//tests:without_" + vendor: [], "//conditions:default": ["//kernels:" + vendor]})
        elif [each for each in architectures if each.startswith("sm_") == (vendor == "cuda")]:
            code_objects.append("//kernels:" + vendor)
    _package(
        name = name,
        architectures = architectures,
        code_objects = code_objects,
        core = _core_library(parts),
        flags = _FLAGS if architectures == None else [],
        listings = ["//tests/mock_device/interpreter:listings"] if architectures and not variants else [],
        loads = loads,
        modules = "//python/native:" + ("modules" if any_python else "_native.cpython-311-x86_64-linux-gnu.so"),
        own_code_objects = [each + ".all" for each in kernels],
        own_mocks = [each + ".mock" for each in kernels],
        parts = parts,
        variants = variants,
        version = native.module_version(),
        **_PRIVATE
    )

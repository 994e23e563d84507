"""One kernel source, for both vendors and the mock device."""

load("@rules_cc//cc:defs.bzl", "cc_library")
load("//toolchains/cuda:rules.bzl", "cuda_code_objects")
load("//toolchains/host:mock_libraries.bzl", "mock_libraries")
load("//toolchains/rocm:rules.bzl", "rocm_code_objects")
load(":architecture.bzl", "selections")

visibility("private")

_VENDOR_RULES = {"cuda": cuda_code_objects, "rocm": rocm_code_objects}

def _selection_impl(ctx):
    selections(ctx.attr._flags)
    return DefaultInfo(files = depset(ctx.files.srcs), runfiles = ctx.runfiles(ctx.files.srcs))

_selection = rule(
    doc = "A filegroup that gets --gfx and --sm checked, even where it holds no files.",
    implementation = _selection_impl,
    attrs = {
        "srcs": attr.label_list(),
        "_flags": attr.label_list(
            default = [Label("//toolchains/{}:architectures".format(each)) for each in _VENDOR_RULES],
        ),
    },
)

def gpu_kernel(name, src, hdrs = [], deps = [], uses_tiles = False, testonly = False, visibility = None):
    """Compiles a family of kernels for AMD, for NVIDIA and for the mock device.

    | Target        | Files                                                                      |
    |---------------|----------------------------------------------------------------------------|
    | `<name>`      | `<architecture>/<name>.hsaco` or `.cubin`, as --config, --gfx and --sm ask |
    | `<name>.all`  | The same for every architecture of both vendors                            |
    | `<name>.mock` | The libraries that the mock device runs in their place                     |

    Args:
      name: The family's name.
      src: The `.cu` file that defines the kernels, with `OPKILN_KERNEL`.
      hdrs: Headers that `src` alone includes.
      deps: `cc_library` targets of further headers. kernels/portable is always there.
      uses_tiles: Whether the mock should run each kind of matrix instruction, not plain arithmetic.
      testonly: As for any rule.
      visibility: As for any rule.
    """
    private = {"tags": ["manual"], "testonly": testonly, "visibility": ["//visibility:private"]}
    library = name + ".headers"
    cc_library(name = library, hdrs = hdrs, deps = deps + [Label("//kernels/portable")], **private)

    selected = []
    for vendor, code_objects in _VENDOR_RULES.items():
        target = "{}.{}".format(name, vendor)
        code_objects(
            name = target,
            src = src,
            family = name,
            library = library,
            **(private | {"visibility": [Label("//kernels:__pkg__"), Label("//tests:__subpackages__")]})
        )

        # Behind a select, a vendor's compiler is not even fetched without its --config.
        selected += select({
            Label("//toolchains/{}:is_enabled".format(vendor)): [target],
            "//conditions:default": [],
        })
    _selection(name = name, srcs = selected, testonly = testonly, visibility = visibility)
    native.filegroup(
        name = name + ".all",
        srcs = ["{}.{}".format(name, vendor) for vendor in _VENDOR_RULES],
        output_group = "all",
        tags = ["manual"],
        testonly = testonly,
        visibility = visibility,
    )
    mock_libraries(
        name = name + ".mock",
        src = src,
        family = name,
        library = library,
        uses_tiles = uses_tiles,
        visibility = visibility,
    )

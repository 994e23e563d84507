"""The macros that a kernel's author uses."""

load("@rules_cc//cc:defs.bzl", "cc_library")
load("//toolchains/cuda:rules.bzl", "cuda_code_objects")
load("//toolchains/host:instruction_sets.bzl", "cpu_libraries")
load("//toolchains/host:mock_libraries.bzl", "mock_libraries")
load("//toolchains/rocm:rules.bzl", "rocm_code_objects")

_VENDOR_RULES = {"cuda": cuda_code_objects, "rocm": rocm_code_objects}

def gpu_kernel(name, src, hdrs = [], deps = [], testonly = False, visibility = None):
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
      testonly: As for any rule.
      visibility: As for any rule.
    """
    private = {"tags": ["manual"], "testonly": testonly, "visibility": ["//visibility:private"]}
    library = name + ".headers"
    cc_library(name = library, hdrs = hdrs, deps = deps + [Label("//kernels/portable")], **private)

    selected = [Label("//toolchains:architecture_flags")]
    for vendor, code_objects in _VENDOR_RULES.items():
        target = "{}.{}".format(name, vendor)
        code_objects(
            name = target,
            src = src,
            family = name,
            library = library,
            **(private | {"visibility": [Label("//tests/toolchains:__pkg__")]})
        )

        # Behind a select, a vendor's compiler is not even fetched without its --config.
        selected += select({
            Label("//toolchains/{}:is_enabled".format(vendor)): [target],
            "//conditions:default": [],
        })
    native.filegroup(name = name, srcs = selected, testonly = testonly, visibility = visibility)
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
        visibility = visibility,
    )

def cpu_kernel(name, src, hdrs = [], deps = [], testonly = False, visibility = None):
    """Compiles a family of kernels for each of the CPU's instruction sets, into one `cc_library`.

    Args:
      name: The library's name.
      src: The `.cu` file that defines the kernels. A `gpu_kernel` may have the same one.
      hdrs: Headers that `src` alone includes.
      deps: `cc_library` targets of further headers. kernels/portable is always there.
      testonly: As for any rule.
      visibility: As for any rule.
    """
    private = {"tags": ["manual"], "testonly": testonly, "visibility": ["//visibility:private"]}
    library = name + ".headers"
    cc_library(name = library, hdrs = hdrs, deps = deps + [Label("//kernels/portable")], **private)
    libraries = cpu_libraries(name, src, library, **private)
    cc_library(name = name, deps = libraries, testonly = testonly, visibility = visibility)

"""The kinds of test. Each runs a file with pytest, against the parts of opkiln that it uses."""

load("@rules_cc//cc:defs.bzl", "cc_binary")
load("@rules_python//python:defs.bzl", "py_test")
load(":architectures.bzl", "TABLE", "USUAL_GPUS")
load(":package.bzl", "opkiln_package")
load(":parts.bzl", "NO_ATTENTION", "has", "with_needs")

visibility("//tests/...")

ASAN_LIBRARIES = ["@llvm//:lib/libclang_rt.asan-x86_64.so", "@llvm//:lib/libstdc++.so.6"]

INTERPRETER = "//tests/mock_device/interpreter"

# malloc would hand each freed tensor's pages back to the system, and fault them in again, 4 KB at
# a time.
_KEEPING_MEMORY = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}

def _threads_for(uses):
    """torch's second thread would only wait for another test's core, but these parts follow it."""
    threaded = [part for part in ["all_reduce", "multi_tensor", "quantize"] if has(with_needs(uses), part)]
    return {} if threaded else {"OMP_NUM_THREADS": "1"}

def _pytest(name, srcs, package, args = [], data = [], deps = [], tags = [], size = "medium", **kwargs):
    """`package` holds the arguments of `opkiln_package`."""
    if not native.existing_rule("device_tests"):
        # A suite that lists no tests holds all of its folder's with the tag. The bundle reads it.
        native.test_suite(name = "device_tests", tags = ["device", "manual"], visibility = ["//tests:__subpackages__"])
    opkiln_package(name = name + ".opkiln", **package)
    py_test(
        name = name,
        size = size,
        srcs = srcs + ["//tests:pytest_main.py"],
        args = ["$(rootpath {})".format(src) for src in srcs] + args,
        data = data + [name + ".opkiln"],
        main = "//tests:pytest_main.py",
        tags = tags + ["no-remote-exec"],  # torch is a link, which would not travel to a worker.
        deps = ["//tests:support"] + deps,
        **kwargs
    )

def host_test(
        name,
        uses = [],
        gpus = [],
        loads = [],
        kernels = [],
        variants = ["plain"],
        wheel = None,
        every_architecture = False,
        older_releases = [],
        srcs = None,
        args = [],
        data = [],
        deps = [],
        env = {},
        tags = [],
        **kwargs):
    """A test that needs no GPU, or that sets up mock ones for itself.

    The tag `nightly` keeps a target out of `bazel test //...`, and `.ci/run --all` runs it.

    Args:
      name: The file's name, without `.py`, unless `srcs` is given.
      uses: The parts of opkiln that it needs, as parts.bzl names them.
      gpus: The architectures whose code it needs.
      loads: Further families, whose code objects it reads or loads but never launches.
      kernels: `gpu_kernel` targets of the test's own.
      variants: The builds that its mock GPUs run: `plain`, `asan` or both.
      wheel: When it gets a wheel, which it finds through tests/support/wheels.py. A test of the
        wheel says `always`. With `nightly`, only the nightly `<name>_from_the_wheel` gets one.
      every_architecture: Whether the nightly `<name>_every_architecture` repeats it with code for
        all of them.
      older_releases: Repositories that its cases marked `older_release` need. Those cases run in
        the nightly `<name>_older_releases`.
      srcs: The files, which run in one process.
      args: For pytest.
      data: Other files that it reads.
      deps: Other libraries that it imports.
      env: Variables to set.
      tags: As for any test.
      **kwargs: Attributes that all tests have.
    """
    small, whole = {
        None: (None, None),
        "always": ("//tests/tools:small_wheel", "//tests:whole_wheel"),
        "nightly": (None, "//tests:whole_wheel"),
    }[wheel]
    runs = {name: (gpus, small, "'not older_release'", [])}
    if wheel == "nightly":
        runs[name + "_from_the_wheel"] = (gpus, whole, "'not older_release'", [])
    if every_architecture:
        runs[name + "_every_architecture"] = (TABLE.keys(), whole, "'not older_release'", [])
    if older_releases:
        runs[name + "_older_releases"] = (gpus, whole, "older_release", older_releases)
    for target, (architectures, wheel_target, markers, releases) in runs.items():
        _pytest(
            target,
            srcs or [name + ".py"],
            dict(uses = uses, architectures = architectures, loads = loads, kernels = kernels, variants = variants),
            args = args + (["-m", markers] if older_releases else []),
            data = data + releases + ([wheel_target] if wheel_target else []),
            deps = deps + ["//tests/mock_device"],
            env = env | ({"OPKILN_TEST_WHEEL": "$(rootpath {})".format(wheel_target)} if wheel_target else {}),
            tags = tags + ([] if target == name else ["nightly"]),
            **kwargs
        )

def device_test(
        name,
        srcs = None,
        uses = [],
        loads = [],
        kernels = [],
        data = [],
        mocks = USUAL_GPUS.keys(),
        asan = False,
        machine_code = [],
        attention_cases = None):
    """A test that takes the `gpu` fixture, and runs on each mock, on a real GPU and in the bundle.

    The mocks share one target, because importing torch takes longer than most files' tests.
    `<name>_device` is the target for a real GPU.

    Args:
      name: The file's name, without `.py`, unless `srcs` is given.
      srcs: The files, which run in one process.
      uses: The parts of opkiln that it needs, as parts.bzl names them.
      loads: Further families, whose code objects it reads or loads but never launches.
      kernels: `gpu_kernel` targets of the test's own.
      data: Other files that it reads.
      mocks: What to run it on: `wave32`, `wave64`, `cuda`, or architectures by name.
      asan: Whether `<name>_asan` runs it under AddressSanitizer too.
      machine_code: What `<name>_machine_code` runs it on with the interpreter, named as in `mocks`.
      attention_cases: If only some cases launch attention's kernels, what picks them with pytest's
        `-k`. They run in `<name>_attention`, and `<name>` has the rest, without that part.
    """
    srcs = srcs or [name + ".py"]
    package = dict(uses = uses, loads = loads, kernels = kernels)
    runs = {
        name: (mocks, "plain", "", []),
        name + "_asan": (["wave64"] if asan else [], "asan", "", []),
        name + "_machine_code": (machine_code, None, "", []),
    }
    if attention_cases:
        runs[name] = (mocks, "plain", "not ({})".format(attention_cases), NO_ATTENTION)
        runs[name + "_attention"] = (mocks, "plain", attention_cases, [])
    for target, (names, variant, cases, left_out) in runs.items():
        gpus = [USUAL_GPUS.get(each, each) for each in names]
        if gpus:
            _pytest(
                target,
                srcs,
                package | dict(uses = uses + left_out, architectures = gpus, variants = [variant] if variant else []),
                size = "medium" if variant else "large",
                args = ["--device=" + gpu for gpu in gpus] + ([] if variant else ["--machine_code"]),
                data = data + (ASAN_LIBRARIES if variant == "asan" else []),
                deps = ["//tests/mock_device"] + ([] if variant else [INTERPRETER]),
                env = _KEEPING_MEMORY | _threads_for(uses) | {"OPKILN_TEST_CASES": cases, "OPKILN_TEST_MODE": variant or "plain"},
            )

    _pytest(
        name + "_device",
        srcs,
        # The cases for a real GPU alone may call what the others do not.
        package | dict(uses = [part for part in uses if not part.startswith("-")], variants = [], any_python = True),
        data = data,
        env = {"OPKILN_TEST_MODE": "device", "OPKILN_DEVICE_PYTHON": "$(DEVICE_PYTHON)"},
        # Unsandboxed, one at a time, and never cached.
        tags = ["device", "local", "exclusive", "external"],
        toolchains = ["//tests:device_python"],
    )

def self_test(family, uses = None, covers = None, name = None, mock = "wave64"):
    """Runs one family's row of `opkiln selftest`, on a mock GPU and on the CPU.

    Args:
      family: The module in selftest/_families.
      uses: The parts that the row needs. By default, the family.
      covers: The kernel families of which it must launch every kernel. By default, the family.
      name: By default, `<family>_selftest`.
      mock: `wave32`, `wave64` or `cuda`.
    """
    host_test(
        name = name or family + "_selftest",
        srcs = ["//tests/selftest:family_test.py"],
        data = ["//tests/selftest:helpers"],
        env = {
            "OPKILN_TEST_CHIP": USUAL_GPUS[mock],
            "OPKILN_TEST_FAMILIES": " ".join([family] if covers == None else covers),
        },
        gpus = [USUAL_GPUS[mock]],
        uses = ["cli", "selftest/" + family] + (uses or [family]),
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

"""The repositories of packages. Bazel fetches each only when a target needs it."""

visibility("//...")

PYTHON_VERSIONS = ["310", "311", "312", "313", "314", "315"]

# The newest that are tested are in the development environment.
_OLDER_RELEASES = {
    "deepspeed_0_14_5": ["deepspeed==0.14.5"],
    "deepspeed_0_17_5": ["deepspeed==0.17.5"],
    "transformers_4_52_4": [
        "accelerate==1.7.0",
        "huggingface-hub==0.36.0",
        "kernels==0.4.4",
        "tokenizers==0.21.4",
        "transformers==4.52.4",
    ],
}

# A nightly test takes its matrix layouts. Beside torch or DeepSpeed, it would change what they do.
_TRITON = "triton==3.9.0"

def _packages_repository_impl(ctx):
    arguments = [ctx.path(".")] + ctx.attr.command
    for lock in ctx.attr.locks:
        ctx.watch(lock)
    if ctx.attr.command in (["conda"], ["python"]):
        arguments.append(ctx.path(ctx.attr.locks[0]))
    if ctx.attr.command == ["pypi"]:
        arguments.append(ctx.getenv("OPKILN_TEST_TORCH", ""))
    result = ctx.execute(
        [
            # Neither this nor the cache's location affects what is fetched, so neither is watched.
            ctx.os.environ.get("OPKILN_HOST_PYTHON", "python3"),
            "-BE",
            "-m",
            "toolchains.packages",
        ] + arguments,
        timeout = 3600,
        working_directory = str(ctx.path(Label("//:MODULE.bazel")).dirname),
    )
    if result.return_code != 0:
        fail("could not fetch {}:\n{}".format(ctx.name, result.stderr))
    ctx.template("BUILD.bazel", ctx.attr.build_file)
    if ctx.attr.macros:  # A copy, as no other repository may load a private file of ours.
        ctx.template("defs.bzl", ctx.attr.macros)

_packages_repository = repository_rule(
    implementation = _packages_repository_impl,
    attrs = {
        "build_file": attr.label(mandatory = True),
        "command": attr.string_list(mandatory = True, doc = "For __main__.py."),
        "locks": attr.label_list(),
        "macros": attr.label(),
    },
)

def _repository(name, command, build_file = None, locks = [], macros = None):
    _packages_repository(
        name = name,
        build_file = Label(":repositories/{}.BUILD".format(build_file or name)),
        command = command,
        locks = [Label(":locks/" + lock) for lock in locks],
        macros = macros,
    )

def _packages_impl(_ctx):
    for name in ["cuda", "hip_runtime", "pybind11", "rocm_device_libs"]:
        _repository(name, ["conda"], locks = [name + ".lock"])
    _repository("llvm", ["conda"], locks = ["llvm.lock"], macros = Label(":repositories/llvm.bzl"))
    _repository("python", ["python"], locks = ["python_311.lock"])
    for version in PYTHON_VERSIONS:
        lock = "python_{}.lock".format(version)
        _repository("python_headers_" + version, ["conda"], "python_headers", [lock])
    for name in ["kernel_test_packages", "pypi"]:
        _repository(name, [name], locks = ["development.txt", "python_311.lock"])
    _repository("recipe_packages", ["recipe_packages"], locks = ["python_311.lock", "recipes.txt"])
    for name, pins in _OLDER_RELEASES.items():
        _repository(name, ["older_release"] + pins, build_file = "older_release")
    _repository("triton", ["triton", _TRITON])
    _repository("qemu", ["qemu"])

packages = module_extension(implementation = _packages_impl)

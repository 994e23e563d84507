"""The repositories of packages. Bazel fetches each only when a target needs it."""

PYTHON_VERSIONS = ["310", "311", "312", "313", "314"]

# The newest that is tested is in the development environment.
_OLDER_DEEPSPEED_VERSIONS = ["0.14.5", "0.17.5"]

def _packages_repository_impl(ctx):
    arguments = [ctx.path(".")] + ctx.attr.command
    if ctx.attr.lock:
        ctx.watch(ctx.attr.lock)
        arguments.append(ctx.path(ctx.attr.lock))
    result = ctx.execute(
        [
            # Neither this nor the cache's location affects what is fetched, so neither is watched.
            ctx.os.environ.get("OPKILN_HOST_PYTHON", "python3"),
            "-B",
            "-m",
            "toolchains.packages",
        ] + arguments,
        timeout = 3600,
        working_directory = str(ctx.path(Label("//:MODULE.bazel")).dirname),
    )
    if result.return_code != 0:
        fail("could not fetch {}:\n{}".format(ctx.name, result.stderr))
    ctx.template("BUILD.bazel", ctx.attr.build_file)

_packages_repository = repository_rule(
    implementation = _packages_repository_impl,
    attrs = {
        "build_file": attr.label(mandatory = True),
        "command": attr.string_list(mandatory = True, doc = "For __main__.py, before the lock."),
        "lock": attr.label(),
    },
)

def _repository(name, command, build_file = None, lock = None):
    _packages_repository(
        name = name,
        build_file = Label(":repositories/{}.BUILD".format(build_file or name)),
        command = command,
        lock = lock and Label(":locks/" + lock),
    )

def _conda_repository(name, build_file = None):
    _repository(name, ["conda"], build_file, lock = name + ".lock")

def _packages_impl(_ctx):
    for name in ["cuda", "hip_runtime", "llvm", "pybind11", "python", "rocm_device_libs"]:
        _conda_repository(name)
    for version in PYTHON_VERSIONS:
        _conda_repository("python_headers_" + version, build_file = "python_headers")
    _repository("pypi", ["pypi"], lock = "development.txt")
    for version in _OLDER_DEEPSPEED_VERSIONS:
        name = "deepspeed_" + version.replace(".", "_")
        _repository(name, ["deepspeed", version], build_file = "deepspeed")
    _repository("qemu", ["qemu"])

packages = module_extension(implementation = _packages_impl)

"""Where the built files go inside the `opkiln` package, in the wheel and in tests alike."""

load("//toolchains:code_objects.bzl", "architecture_of")
load("//toolchains/cuda:architectures.bzl", "CUDA")
load("//toolchains/rocm:architectures.bzl", "ROCM")

visibility("//...")

BUILT_FILES_ATTRS = {
    "_manifest": attr.label(default = "//tools/wheel:manifest", executable = True, cfg = "exec"),
}

def built_files(ctx, version, native_files, code_objects):
    """Writes the manifest of the code objects, and gives every built file its place.

    Args:
      ctx: Of a rule that has `BUILT_FILES_ATTRS`.
      version: What `opkiln.__version__` will be.
      native_files: libopkiln.so and the Python modules over it.
      code_objects: Files named `<architecture>/<family>.*`.

    Returns:
      The files, by their paths from site-packages.
    """
    table = {
        each.name: {
            "capabilities": each.capabilities,
            "cards": each.cards,
            "flag": vendor.flag,
            "vendor": vendor.name,
            "wave_size": each.wave_size,
        }
        for vendor in [ROCM, CUDA]
        for each in vendor.architectures
    }
    manifest = ctx.actions.declare_file(ctx.label.name + ".manifest.json")
    ctx.actions.run(
        arguments = [manifest.path, version, json.encode(table.items())] + [file.path for file in code_objects],
        executable = ctx.executable._manifest,
        inputs = code_objects,
        mnemonic = "CodeManifest",
        outputs = [manifest],
    )
    return (
        {"opkiln/" + file.basename: file for file in native_files} |
        {"opkiln/_code/{}/{}".format(architecture_of(file), file.basename): file for file in code_objects} |
        {"opkiln/_code/manifest.json": manifest}
    )

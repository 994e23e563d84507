"""Disassembles each AMD code object once, for all the tests that interpret it."""

load("//toolchains:code_objects.bzl", "architecture_of")

visibility("private")

def _listings_impl(ctx):
    archives = []
    for code_object in ctx.files.code_objects:
        archive = ctx.actions.declare_file(
            "{}/{}/{}.zip".format(ctx.label.name, architecture_of(code_object), code_object.basename),
        )
        ctx.actions.run(
            arguments = [ctx.file._disassembler.path, code_object.path, archive.path],
            executable = ctx.executable._writer,
            inputs = [code_object, ctx.file._disassembler] + ctx.files._libraries,
            mnemonic = "Disassemble",
            outputs = [archive],
        )
        archives.append(archive)
    return DefaultInfo(files = depset(archives))

listings = rule(
    doc = "Its outputs are `<name>/<architecture>/<code object>.zip`, which disassembly.py reads.",
    implementation = _listings_impl,
    attrs = {
        "code_objects": attr.label(),
        "_disassembler": attr.label(default = "@llvm//:bin/llvm-objdump", allow_single_file = True),
        "_libraries": attr.label(default = "@llvm//:shared_libraries"),
        "_writer": attr.label(default = ":disassembly", executable = True, cfg = "exec"),
    },
)

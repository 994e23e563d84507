"""Compiles one kernel source to one code object for each of a vendor's architectures."""

load("@rules_cc//cc/common:cc_info.bzl", "CcInfo")
load(":architecture.bzl", "SelectionInfo", "target_macros")

visibility("//...")

def gpu_toolchain_info(compiler, files, arguments, architecture_format, env = {}):
    """Returns what a vendor's toolchain provides.

    Args:
      compiler: The program to run.
      files: A depset of everything else that it reads.
      arguments: The arguments that every compile gets.
      architecture_format: The argument that names the target, with `%s` for the name.
      env: The whole of the compiler's environment.
    """
    return platform_common.ToolchainInfo(
        compiler = compiler,
        files = files,
        arguments = arguments,
        architecture_format = architecture_format,
        env = env,
    )

def architecture_of(code_object):
    """Returns the name of the architecture that a code object's `File` was compiled for."""
    return code_object.dirname.rpartition("/")[2]

def code_objects_rule(vendor):
    """Returns a rule whose outputs are `<architecture>/<family>.<extension>`.

    It declares an action for every architecture in the table, and Bazel runs those whose output
    is asked for: the ones on the command line by default, or all with the output group `all`.
    The flags are thus in no action's key, and widening them recompiles nothing.

    Args:
      vendor: `ROCM` or `CUDA`.
    """
    toolchain_type = Label("//toolchains/{}:toolchain_type".format(vendor.name))

    def implementation(ctx):
        toolchain = ctx.toolchains[toolchain_type]
        headers = ctx.attr.library[CcInfo].compilation_context
        inputs = depset([ctx.file.src], transitive = [headers.headers, toolchain.files])
        include_paths = depset(transitive = [
            headers.quote_includes,
            headers.includes,
            headers.system_includes,
            headers.external_includes,
        ])
        outputs = {}
        for target in vendor.architectures:
            output = ctx.actions.declare_file(
                "{}/{}.{}".format(target.name, ctx.attr.family, vendor.extension),
            )
            arguments = ctx.actions.args()
            arguments.add_all(toolchain.arguments)
            arguments.add(target.name + target.suffix, format = toolchain.architecture_format)
            arguments.add_all(target_macros(target.wave_size, target.capabilities), format_each = "-D%s")
            arguments.add_all(headers.defines, format_each = "-D%s")
            arguments.add_all(include_paths, format_each = "-I%s")
            arguments.add(ctx.file.src)
            arguments.add("-o", output)
            ctx.actions.run(
                arguments = [arguments],
                env = toolchain.env,
                executable = toolchain.compiler,
                inputs = inputs,
                mnemonic = "GpuCompile",
                outputs = [output],
                progress_message = "Compiling {} for {}".format(ctx.file.src.short_path, target.name),
                toolchain = toolchain_type,
            )
            outputs[target.name] = output
        return [
            DefaultInfo(files = depset([outputs[name] for name in ctx.attr._flag[SelectionInfo].names])),
            OutputGroupInfo(all = outputs.values()),
        ]

    return rule(
        implementation = implementation,
        attrs = {
            "family": attr.string(mandatory = True),
            "library": attr.label(mandatory = True, providers = [CcInfo]),
            "src": attr.label(mandatory = True, allow_single_file = [".cu"]),
            "_flag": attr.label(default = Label("//toolchains/{}:architectures".format(vendor.name))),
        },
        toolchains = [toolchain_type],
    )

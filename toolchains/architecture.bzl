"""What a GPU architecture is, and the flag that chooses among a vendor's."""

load("@bazel_skylib//rules:common_settings.bzl", "BuildSettingInfo")

visibility("//...")

# A kernel sees each as the macro OPKILN_HAS_<NAME>, 0 or 1.
TILE_CAPABILITIES = [
    "async_barriers",  # At an mbarrier, arriving and waiting are apart, and copies can arrive too.
    "async_copy",  # cp.async copies from global to shared memory without using registers.
    "bulk_copy",  # One instruction copies a box of a tensor to shared memory (TMA).
    "flushing_mfma",  # CDNA 2's fp16 and bf16 MFMAs take subnormal inputs and results for zero.
    "large_shared_memory",  # A block may have 227 KiB of shared memory, and not only 99 or fewer.
    "mfma",  # CDNA has the MFMA matrix instructions.
    "mfma_bf16_1k",  # From CDNA 2 on, a bf16 MFMA has the same K as an fp16 one.
    "mfma_k32",  # CDNA 4's MFMA has K = 32, at twice the rate.
    "mma",  # Turing's mma.sync has K = 8, and takes only fp16.
    "mma_k16",  # Ampere's mma.sync has K = 16, and also takes bf16.
    "mma_volta",  # Volta's mma.sync takes only fp16, in a fragment layout of its own.
    "wgmma",  # Hopper's four warps multiply together, while they go on with other work.
    "wmma_gfx11",  # RDNA 3 has the WMMA matrix instructions.
    "wmma_gfx12",  # RDNA 4's WMMA has another fragment layout than RDNA 3's.
]
CAPABILITIES = TILE_CAPABILITIES + [
    "bf16_rounding",  # One instruction rounds fp32 to bf16.
]

SelectionInfo = provider(
    doc = "The architectures of one vendor that the command line asks for.",
    fields = {
        "error": "Set if the flag came without the vendor's --config, which only tests may do.",
        "flagged": "What the flag names, with or without that --config. Empty if it is not given.",
        "names": "In the table's order. Empty without the vendor's --config.",
        "narrowed": "Whether the table holds others too.",
        "vendor": "`rocm` or `cuda`.",
    },
)

def architecture(name, wave_size, capabilities, cards, suffix = ""):
    """One row of a vendor's table. Only the compiler sees the name with its `suffix`."""
    return struct(name = name, wave_size = wave_size, capabilities = capabilities, cards = cards, suffix = suffix)

def target_macros(wave_size, capabilities):
    """Returns the definitions through which kernels/portable learns of its target."""
    return ["OPKILN_WAVE_SIZE={}".format(wave_size)] + [
        "OPKILN_HAS_{}={}".format(each.upper(), int(each in capabilities))
        for each in CAPABILITIES
    ]

def kinds_of(architectures, uses_tiles):
    """Groups architectures for which the host compiles a kernel source alike.

    Args:
      architectures: Rows of the vendors' tables.
      uses_tiles: If not, no capability tells them apart, and only the wave size does.

    Returns:
      For each pair of a wave size and capabilities, the macros to compile with.
    """
    kinds = {}
    for each in architectures:
        capabilities = tuple([name for name in each.capabilities if uses_tiles and name in TILE_CAPABILITIES])
        kinds.setdefault((each.wave_size, capabilities), []).append(each.name)
    return {kind: ["OPKILN_MOCK_DEVICE=" + "+".join(names)] + target_macros(*kind) for kind, names in kinds.items()}

def _hints(vendor, word):
    """Returns a sentence, or none, about a word that names no architecture."""
    reason = vendor.unbuildable.get(vendor.canonical_name(word.lower()))
    if reason:
        return ["{} cannot be built, as {}".format(word, reason)]
    if word.lower() in ("auto", "native"):
        return ["Only pip and uv look for this machine's cards, with `-C {}=auto`".format(vendor.flag)]
    rows = [each for each in vendor.architectures if word.upper() in each.cards.replace(",", "").split(" ")]
    return ["{} is for the {}".format(rows[0].name, rows[0].cards)] if len(rows) == 1 else []

def select_architectures(vendor, values, enabled):
    """Reads the values of --gfx or --sm.

    Args:
      vendor: `ROCM` or `CUDA`.
      values: One string for each use of the flag.
      enabled: Whether the vendor's --config was given.

    Returns:
      A struct of `names`, and of `error`, which is None if the values are good.
    """
    text = " ".join(values)
    for separator in [",", ";", "\"", "'", "[", "]", "\t", "\n", "\r"]:
        text = text.replace(separator, " ")
    words = [word for word in text.split(" ") if word]
    known = [each.name for each in vendor.architectures]
    wanted = [vendor.canonical_name(word.lower()) for word in words]
    unknown = [word for word, name in zip(words, wanted) if name not in known]

    problem = None
    if values and not enabled:
        problem = "needs --config=" + vendor.name
    elif unknown:
        hints = [hint for word in unknown for hint in _hints(vendor, word)]
        problem = ". ".join(["does not know " + ", ".join(unknown)] + hints)
    elif values and not words:
        problem = "names nothing; leave it out to build every architecture"
    if problem:
        error = "--{} {}. Valid names: {}.".format(vendor.flag, problem, ", ".join(known))
        return struct(names = [], error = error)
    names = [name for name in known if enabled and (name in wanted or not values)]
    return struct(names = names, error = None)

def selections(flags):
    """Returns what --config, --gfx and --sm ask for, and fails if they disagree.

    Args:
      flags: The target behind each vendor's flag.

    Returns:
      A `SelectionInfo` for each.
    """
    for flag in flags:
        if flag[SelectionInfo].error:
            fail(flag[SelectionInfo].error)
    return [flag[SelectionInfo] for flag in flags]

def architectures_flag_rule(vendor):
    """Returns the rule behind --gfx or --sm.

    Args:
      vendor: `ROCM` or `CUDA`.
    """

    def implementation(ctx):
        enabled = ctx.attr.enabled[BuildSettingInfo].value
        values = ctx.build_setting_value
        flagged = select_architectures(vendor, values, enabled = True)
        if flagged.error:
            fail(flagged.error)
        selection = select_architectures(vendor, values, enabled)
        return SelectionInfo(
            error = selection.error,
            flagged = flagged.names if values else [],
            names = selection.names,
            narrowed = len(selection.names) < len(vendor.architectures),
            vendor = vendor.name,
        )

    return rule(
        implementation = implementation,
        attrs = {"enabled": attr.label(mandatory = True, providers = [BuildSettingInfo])},
        build_setting = config.string_list(flag = True, repeatable = True),
    )

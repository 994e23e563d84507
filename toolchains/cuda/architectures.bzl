"""The NVIDIA architectures."""

load("//toolchains:architecture.bzl", "architecture")

visibility("//...")

_AMPERE = ["async_copy", "bf16_rounding", "mma", "mma_k16"]
_LARGE_AMPERE = _AMPERE + ["large_shared_memory"]

_ARCHITECTURES = [
    architecture("sm_70", 32, ["mma_volta"], "V100"),
    architecture("sm_75", 32, ["mma"], "T4, RTX 20 series"),
    architecture("sm_80", 32, _AMPERE, "A100, A30"),
    architecture("sm_86", 32, _AMPERE, "A10, A40, RTX 30 series"),
    architecture("sm_89", 32, _AMPERE, "L4, L40S, RTX 40 series"),
    # wgmma needs the target sm_90a. Its code runs on no later chip, but neither does sm_90's.
    architecture("sm_90", 32, _LARGE_AMPERE + ["async_barriers", "bulk_copy", "wgmma"], "H100, H200", suffix = "a"),
    architecture("sm_100", 32, _LARGE_AMPERE, "B200, B300"),
    architecture("sm_120", 32, _AMPERE, "RTX 50 series, RTX PRO 6000"),
]

def _canonical_name(word):
    # No PTX is shipped, and the table decides which rows get the instructions that a suffix adds.
    number = word.removesuffix("+ptx").removesuffix("-real").removesuffix("-virtual").rstrip("af")
    number = number.removeprefix("compute").removeprefix("sm").lstrip("_-")
    name = "sm_" + number.replace(".", "").replace("_", "")

    # Like the loader, this takes the nearest earlier minor version for a chip that has no row.
    runnable = [each.name for each in _ARCHITECTURES if each.name[:-1] == name[:-1] and each.name <= name]
    is_number = name.removeprefix("sm_").isdigit()
    return runnable[-1] if runnable and is_number else name

CUDA = struct(
    name = "cuda",
    flag = "sm",
    extension = "cubin",
    canonical_name = _canonical_name,
    architectures = _ARCHITECTURES,
    # Chips that people will ask for, each with the reason that it has no row.
    unbuildable = {"sm_110": "it exists only beside Arm processors, and the wheel is for x86-64"},
)

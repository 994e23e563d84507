"""The NVIDIA architectures."""

load("//toolchains:architecture.bzl", "architecture")

visibility("//...")

def _canonical_name(word):
    # No PTX is shipped, and no kernel needs the instructions that the suffixes `a` and `f` add.
    number = word.removesuffix("+ptx").rstrip("af").replace(".", "")
    for prefix in ["compute_", "sm_", "sm"]:
        number = number.removeprefix(prefix)
    return "sm_" + number

_AMPERE = ["async_copy", "bf16_rounding", "mma", "mma_k16"]

CUDA = struct(
    name = "cuda",
    flag = "sm",
    extension = "cubin",
    canonical_name = _canonical_name,
    architectures = [
        architecture("sm_70", 32, ["mma_volta"], "V100"),
        architecture("sm_75", 32, ["mma"], "T4, RTX 20 series"),
        architecture("sm_80", 32, _AMPERE, "A100, A30"),
        architecture("sm_86", 32, _AMPERE, "A10, A40, RTX 30 series"),
        architecture("sm_89", 32, _AMPERE, "L4, L40S, RTX 40 series"),
        architecture("sm_90", 32, _AMPERE, "H100, H200"),
        architecture("sm_100", 32, _AMPERE, "B200"),
        architecture("sm_120", 32, _AMPERE, "RTX 50 series, RTX PRO 6000"),
    ],
)

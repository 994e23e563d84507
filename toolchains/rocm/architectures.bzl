"""The AMD architectures."""

load("//toolchains:architecture.bzl", "architecture")

visibility("//...")

def _canonical_name(word):
    # Code that names neither xnack nor sramecc runs with either setting of each.
    number = word.split(":")[0].removeprefix("gfx").lstrip("_-")
    parts = number.split(".")
    if len(parts) == 3 and all([part.isdigit() for part in parts]):  # As in HSA_OVERRIDE_GFX_VERSION.
        number = "%d%x%x" % (int(parts[0]), int(parts[1]), int(parts[2]))
    return "gfx" + number

ROCM = struct(
    name = "rocm",
    flag = "gfx",
    extension = "hsaco",
    canonical_name = _canonical_name,
    architectures = [
        architecture("gfx900", 64, [], "RX Vega 56, RX Vega 64, MI25"),
        architecture("gfx906", 64, [], "Radeon VII, MI50, MI60"),
        architecture("gfx908", 64, ["mfma"], "MI100"),
        architecture("gfx90a", 64, ["mfma", "mfma_bf16_1k", "flushing_mfma"], "MI210, MI250, MI250X"),
        architecture("gfx90c", 64, [], "Ryzen 4000 and 5000 graphics"),
        architecture("gfx942", 64, ["mfma", "mfma_bf16_1k"], "MI300A, MI300X, MI325X"),
        architecture("gfx950", 64, ["mfma", "mfma_bf16_1k", "mfma_k32", "bf16_rounding"], "MI350X, MI355X"),
        architecture("gfx1010", 32, [], "RX 5600 XT, RX 5700, RX 5700 XT"),
        architecture("gfx1011", 32, [], "PRO V520"),
        architecture("gfx1012", 32, [], "RX 5500, RX 5500 XT"),
        architecture("gfx1030", 32, [], "RX 6800, RX 6800 XT, RX 6900 XT, RX 6950 XT, PRO W6800"),
        architecture("gfx1031", 32, [], "RX 6700 XT, RX 6750 XT"),
        architecture("gfx1032", 32, [], "RX 6600, RX 6600 XT, RX 6650 XT"),
        architecture("gfx1033", 32, [], "Steam Deck"),
        architecture("gfx1034", 32, [], "RX 6400, RX 6500 XT"),
        architecture("gfx1035", 32, [], "Radeon 660M, Radeon 680M"),
        architecture("gfx1036", 32, [], "Ryzen 7000 and 9000 desktop graphics"),
        architecture("gfx1100", 32, ["wmma_gfx11"], "RX 7900 XT, RX 7900 XTX, PRO W7800, PRO W7900"),
        architecture("gfx1101", 32, ["wmma_gfx11"], "RX 7700 XT, RX 7800 XT, PRO W7700"),
        architecture("gfx1102", 32, ["wmma_gfx11"], "RX 7600, RX 7600 XT"),
        architecture("gfx1103", 32, ["wmma_gfx11"], "Radeon 740M, Radeon 760M, Radeon 780M"),
        architecture("gfx1150", 32, ["wmma_gfx11"], "Radeon 880M, Radeon 890M"),
        architecture("gfx1151", 32, ["wmma_gfx11"], "Radeon 8050S, Radeon 8060S"),
        architecture("gfx1152", 32, ["wmma_gfx11"], "Radeon 840M, Radeon 860M"),
        architecture("gfx1153", 32, ["wmma_gfx11"], "Radeon 820M"),
        architecture("gfx1200", 32, ["wmma_gfx12"], "RX 9060, RX 9060 XT"),
        architecture("gfx1201", 32, ["wmma_gfx12"], "RX 9070, RX 9070 XT, AI PRO R9700"),
    ],
    # Chips that people will ask for, each with the reason that it has no row.
    unbuildable = {"gfx1250": "the locked ROCm device libraries have no code for it"},
)

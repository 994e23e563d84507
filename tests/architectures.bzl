"""The architectures that tests run on."""

load("//toolchains/cuda:architectures.bzl", "CUDA")
load("//toolchains/rocm:architectures.bzl", "ROCM")

visibility("//tests/...")

TABLE = {each.name: each for each in ROCM.architectures + CUDA.architectures}

# One of each instruction set and matrix family. `.ci/run` compiles these, and `--all` the rest.
REPRESENTATIVES = [
    "gfx906",
    "gfx908",
    "gfx90a",
    "gfx942",
    "gfx950",
    "gfx1030",
    "gfx1100",
    "gfx1201",
    "sm_70",
    "sm_75",
    "sm_86",
    "sm_90",
]

# The ops' tests run the machine code of these.
INTERPRETED = [name for name in REPRESENTATIVES if name.startswith("gfx")]
ALL_AMD = [each.name for each in ROCM.architectures]

# The mock GPUs that a device test runs on by default, under the names that its `mocks` may give.
USUAL_GPUS = {"wave32": "gfx1100", "wave64": "gfx942", "cuda": "sm_90"}

# Between them, these have every way of multiplying tiles.
NVIDIA_MATRIX_FAMILIES = [name for name in REPRESENTATIVES if name.startswith("sm_")]
MATRIX_FAMILIES = INTERPRETED + NVIDIA_MATRIX_FAMILIES

# For a kernel without tiles, the mock runs the same library for NVIDIA as for AMD's 32 lanes.
WAVES = ["wave32", "wave64"]

# These add main loops beside the portable ones, which stay for the cases that they do not take. So
# sm_90 compiles everything that sm_100 does, and stands for it.
_ONLY_ADDING = ["async_barriers", "bulk_copy", "wgmma"]

def _check_representatives():
    kinds = [(TABLE[name].wave_size, TABLE[name].capabilities) for name in REPRESENTATIVES]
    kinds += [(size, [each for each in names if each not in _ONLY_ADDING]) for size, names in kinds]
    for name, each in TABLE.items():
        if (each.wave_size, each.capabilities) not in kinds:
            fail(name, "compiles code that no other architecture does; add it to REPRESENTATIVES.")

_check_representatives()

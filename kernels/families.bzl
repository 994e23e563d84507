"""What the wheel takes from kernels/."""

visibility("//...")

_FOLDERS = [
    "activation",
    "adagrad",
    "adam",
    "attention",
    "column_sums",
    "decode",
    "fp6",
    "lamb",
    "lion",
    "multi_tensor",
    "norm",
    "quantize",
    "softmax",
    "tokens",
]

_HOST_ONLY_FOLDERS = ["all_reduce", "offload"]

# The gpu_kernel() targets.
FAMILIES = ["//kernels/{0}:{0}".format(folder) for folder in _FOLDERS]

# What is linked into the core library.
HOST_LIBRARIES = ["//kernels/{}:host".format(folder) for folder in _FOLDERS + _HOST_ONLY_FOLDERS]

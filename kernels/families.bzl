"""What the wheel takes from kernels/."""

visibility("//...")

# The gpu_kernel() targets.
FAMILIES = [
    "//kernels/adagrad:adagrad",
    "//kernels/adam:adam",
    "//kernels/lamb:lamb",
    "//kernels/lion:lion",
    "//kernels/multi_tensor:multi_tensor",
]

# What is linked into the core library.
HOST_LIBRARIES = [
    "//kernels/adagrad:host",
    "//kernels/adam:host",
    "//kernels/lamb:host",
    "//kernels/lion:host",
    "//kernels/multi_tensor:host",
]

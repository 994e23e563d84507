"""What the kernels on tiles ask of their tensors."""

import torch
from torch import Tensor

DTYPE_NAMES = {torch.float16: "float16", torch.bfloat16: "bfloat16"}
ALIGNMENT = 8  # In elements, which make 16 bytes.


def dtype_name(name: str, tensor: Tensor) -> str:
    if tensor.dtype not in DTYPE_NAMES:
        raise TypeError(
            f"On a GPU, {name} must be float16 or bfloat16, not {tensor.dtype}; convert it, or "
            "use torch.autocast."
        )
    return DTYPE_NAMES[tensor.dtype]


def aligned(tensor: Tensor) -> Tensor:
    """Returns it with dense rows that start at multiples of 16 bytes. It copies only if it must."""
    *strides, last_stride = tensor.stride()
    is_aligned = tensor.data_ptr() % 16 == 0 and not any(each % ALIGNMENT for each in strides)
    if is_aligned and last_stride == 1 and not tensor.is_neg():
        return tensor
    return tensor.new_empty(tensor.shape).copy_(tensor)

"""Has torch's `FlopCounterMode` count opkiln's attention as it does torch's own fused one."""

import functools
import math
from types import ModuleType

import torch

from opkiln import _after_import
from opkiln._core.tensor_spec import Shape


def _flops(products: int, packed: Shape, *others: object, out_shape: object) -> int:
    """The mode passes a shape for each tensor."""
    return products * 2 * math.prod(packed) // 3 * packed[1]


def _register(flop_counter: ModuleType) -> None:
    ops = torch.ops.opkiln
    for op, products in (ops.self_attention, 2), (ops.self_attention_backward, 5):
        # torch 2.4's `register_flop_formula` files a formula where its mode does not look.
        formula = flop_counter.shape_wrapper(functools.partial(_flops, products))
        flop_counter.flop_registry[op] = formula


def enable() -> None:
    # To import that module here would import Triton too.
    _after_import.install({"torch.utils.flop_counter": _register})

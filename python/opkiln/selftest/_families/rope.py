"""Every kernel of RoPE, against a product of complex numbers in float64."""

import itertools

import torch
from torch import Tensor

from opkiln import ops
from opkiln.selftest._check import Checks
from opkiln.selftest._families._row_ops import HALVES, check_rounded, on_device_and_exact

# A head's size and its rotated columns: the whole head, a part in vectors, and one not in vectors.
_WIDTHS = [(32, 32), (40, 32), (10, 6)]


def _formula(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    x, y, rest = heads.tensor_split([cos.size(-1), 2 * cos.size(-1)], -1)
    turned = torch.complex(x, y) * torch.complex(cos, sin)
    return torch.cat([turned.real, turned.imag, rest], -1)


def rope(device: torch.device) -> Checks:
    dtypes = [(each, each) for each in (torch.float32, *HALVES)]
    dtypes += [(each, torch.float32) for each in HALVES]
    for (dtype, of_tables), (size, columns) in itertools.product(dtypes, _WIDTHS):
        inputs = [torch.randn(2, heads, 5, size).to(dtype) for heads in (6, 1)]
        inputs += [torch.randn(5, columns // 2).to(of_tables) for _ in range(2)]
        placed, exact = on_device_and_exact(device, inputs)
        rotated = ops.rope(placed[0], placed[1], placed[2], placed[3], rotary_dim=columns)
        for name, actual, heads in zip(("queries", "keys"), rotated, exact, strict=False):
            label = f"rope of {name} of {size} by {of_tables} in".replace("torch.", "")
            yield check_rounded(label, actual, _formula(heads, *exact[2:]))

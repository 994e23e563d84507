"""Folds the leading dimensions that torch's attention allows into the op's one batch and heads.

A mask is never expanded. If it is broadcast along some leading dimensions and not along others,
those that it treats as it does the heads join the heads, and the rest make the batch.
"""

import math
from typing import NamedTuple

from torch import Tensor

from opkiln._core.tensor_spec import Shape
from opkiln.ops._flash.sdpa_checks import size_at


def unexpanded(mask: Tensor) -> Tensor:
    """Undoes `expand`, which a conversion or a `reshape` would write out."""
    if not mask.requires_grad:
        for at in range(mask.dim()):
            if mask.shape[at] > 1 and mask.stride(at) == 0:
                mask = mask.narrow(at, 0, 1)
    return mask


class Folding(NamedTuple):
    leading: Shape  # The output's sizes before its queries. The last of them is its heads.
    outer: tuple[int, ...]  # The dimensions that make the batch.
    inner: tuple[int, ...]  # Those that make the heads, which end with the heads' own.

    def _folded(self, tensor: Tensor) -> Tensor:
        """Takes a tensor that has every dimension."""
        dims, shape = len(self.leading), tensor.shape
        batch, heads = (math.prod([shape[at] for at in each]) for each in (self.outer, self.inner))
        ordered = tensor.permute(*self.outer, *self.inner, dims, dims + 1)
        return ordered.reshape(batch, heads, shape[-2], shape[-1])

    def heads(self, tensor: Tensor, heads: int) -> Tensor:
        """Folds a query, a key or a value, and repeats its heads until there are so many."""
        own = size_at(tensor, -3)
        if own not in (1, heads):
            tensor = tensor.repeat_interleave(heads // own, -3)
        return self._folded(tensor.expand(*self.leading[:-1], heads, *tensor.shape[-2:]))

    def mask(self, mask: Tensor) -> Tensor:
        while mask.dim() < len(self.leading) + 2:
            mask = mask.unsqueeze(0)
        return self._folded(mask)

    def unfolded(self, output: Tensor) -> Tensor:
        order, dims = [*self.outer, *self.inner], len(self.leading)
        output = output.view(*[self.leading[at] for at in order], *output.shape[2:])
        if len(self.inner) == 1:
            return output
        return output.permute(*[order.index(at) for at in range(dims)], dims, dims + 1).contiguous()


def folding_for(leading: Shape, mask: Tensor | None) -> Folding:
    """`leading` has at least the heads."""
    last = len(leading) - 1
    batch_dims = tuple(range(last))
    if mask is None:
        return Folding(leading, batch_dims, (last,))
    is_shared = [size_at(mask, at - last - 3) == 1 for at in range(last + 1)]
    long_dims = [at for at in batch_dims if leading[at] != 1]
    inner = [at for at in long_dims if is_shared[at] == is_shared[last]]
    if len(inner) == len(long_dims):
        inner = []
    return Folding(leading, tuple([at for at in batch_dims if at not in inner]), (*inner, last))

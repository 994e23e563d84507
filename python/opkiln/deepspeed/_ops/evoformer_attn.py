"""DeepSpeed's `evoformer_attn` op: attention with a mask bias and a pair bias.

DeepSpeed passes an empty tensor for a bias that is absent.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opkiln import ops
from opkiln._core import checks
from opkiln.ops import _attention

__all__ = ["attention", "attention_bwd"]


def _with_five_dims(tensor: Tensor) -> Tensor:
    """Reshapes to [batches, sequences, length, heads, head size]."""
    checks.check("Each of q, k and v", tensor)
    if tensor.dim() < 3 or tensor.dim() == 5:
        return tensor
    return tensor.reshape(1, math.prod(tensor.shape[:-3]), *tensor.shape[-3:])


def _present(bias: Tensor) -> Tensor | None:
    return None if bias.shape == (0,) else bias


def front_end(Q: Tensor, K: Tensor, V: Tensor, biases: Sequence[Tensor | None]) -> Tensor:
    """Replaces `DS4Sci_EvoformerAttention`."""
    if len(biases) > 2:
        raise ValueError(f"biases may hold a mask and a pair bias, not {len(biases)} tensors.")
    mask_bias, pair_bias = [*biases, None, None][:2]
    heads = [_with_five_dims(each) for each in (Q, K, V)]
    output = ops.evoformer_attention(*heads, mask_bias=mask_bias, pair_bias=pair_bias)
    return output if Q.dim() == 5 else output.reshape(Q.shape)


def _arguments(q: Tensor, k: Tensor, v: Tensor, bias1: Tensor, bias2: Tensor) -> tuple[object, ...]:
    heads = map(_with_five_dims, (q, k, v))
    return *heads, _present(bias1), _present(bias2), None, 0, q.size(-1) ** -0.5


def _unpadded_lse(lse: Tensor, q: Tensor) -> Tensor:
    """Returns the logsumexp buffer without its padding, as [batches, sequences, heads, queries]."""
    batches, sequences, length, heads, _ = _with_five_dims(q).shape
    shape = batches * sequences, heads, -(-length // 32) * 32
    checks.check_shape("lse", lse, shape, "as DeepSpeed makes it")
    return lse.view(batches, sequences, *shape[1:])[..., :length]


@torch.no_grad()
def attention(
    q: Tensor, k: Tensor, v: Tensor, bias1: Tensor, bias2: Tensor, o: Tensor, lse: Tensor
) -> None:
    """Writes the output to `o`, and each row's logsumexp to `lse`."""
    checks.check_shape("o", o, q.shape, "like q")
    logsumexp = _unpadded_lse(lse, q)
    output, statistics = _attention.FORWARD(*_arguments(q, k, v, bias1, bias2))
    row_max, inverse_row_sum = statistics[..., : q.size(-3)].unbind(-2)
    o.copy_(output.view(o.shape))
    logsumexp.copy_(row_max * math.log(2) - inverse_row_sum.log())


@torch.no_grad()
def attention_bwd(
    go: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    lse: Tensor,
    delta: Tensor,
    bias1: Tensor,
    bias2: Tensor,
    gq: Tensor,
    gk: Tensor,
    gv: Tensor,
    gb1: Tensor,
    gb2: Tensor,
) -> None:
    """Writes the gradients to `gq`, `gk`, `gv`, `gb1` and `gb2`.

    This runs the forward pass again and ignores `lse`: in the logsumexp of a row masked by -1e9,
    log(sum) is lost to rounding.
    """
    destinations = {"gq": gq, "gk": gk, "gv": gv, "gb1": _present(gb1), "gb2": _present(gb2)}
    for (name, grad), of in zip(destinations.items(), (q, k, v, bias1, bias2), strict=True):
        checks.check_shape(name, grad, of.shape, "like what it is the gradient of")
    problem = _arguments(q, k, v, bias1, bias2)
    are_wanted = (destinations[name] is not None for name in ("gb1", "gb2"))
    results = *_attention.FORWARD(*problem), _with_five_dims(go)
    grads = _attention.BACKWARD(*problem, *results, *are_wanted)
    for destination, grad in zip(destinations.values(), grads, strict=True):
        if destination is not None:
            destination.copy_(grad.view(destination.shape))

"""The routing of FastGen's mixture of experts. Each function writes to its leading arguments."""

import torch

from opkiln._core.dtypes import DTYPES
from opkiln._core.plan import Plan
from opkiln._core.planning import planned_with_keywords
from opkiln._core.tensor_spec import TensorSpec
from opkiln.deepspeed._ops import _buffers
from opkiln.deepspeed._ops.ragged_device_ops.metadata import INT32, INT64
from opkiln.ops import _moe

_FLOAT32 = (torch.float32,)


def _top_k(name: str, tensor: TensorSpec, dtypes: tuple[torch.dtype], tokens: int) -> int:
    """Checks the first of a call's tensors that has an element for each of a token's experts."""
    _buffers.check(name, tensor, dtypes, tokens=tokens, top_k=None)
    if tensor.size(1) == 0:
        raise ValueError(f"{name} must have a column for each of a token's experts, and has none.")
    return tensor.size(1)


@planned_with_keywords
def top_k_gating(
    plan: Plan,
    expert_counts: TensorSpec,
    scores: TensorSpec,
    assignments: TensorSpec,
    offsets: TensorSpec,
    logits: TensorSpec,
    batch_metadata: TensorSpec,
) -> None:
    """Chooses each token's experts, and adds them to `expert_counts`.

    The first element of `batch_metadata` is the number of tokens that are not padding.
    """
    _buffers.check("logits", logits, DTYPES, tokens=None, experts=None)
    tokens, experts = logits.shape
    top_k = _top_k("scores", scores, _FLOAT32, tokens)
    if top_k > experts:
        raise ValueError(f"scores asks for each token's top {top_k} experts, of only {experts}.")
    _buffers.check("expert_counts", expert_counts, INT32, experts=experts)
    _buffers.check("assignments", assignments, INT32, tokens=tokens, top_k=top_k)
    _buffers.check("offsets", offsets, INT32, tokens=tokens, top_k=top_k)
    _buffers.check("batch_metadata", batch_metadata, INT32, fields=2)
    plan.lead_with(logits)
    inputs = logits, batch_metadata
    with _buffers.writing(
        plan,
        inputs,
        expert_counts=expert_counts,
        scores=scores,
        assignments=assignments,
        offsets=offsets,
    ) as written:
        _moe.route(plan, *inputs, *written)


@planned_with_keywords
def moe_scatter(
    plan: Plan,
    moe_input: TensorSpec,
    expert_count_cumsums: TensorSpec,
    mapped_slots: TensorSpec,
    activations: TensorSpec,
    expert_counts: TensorSpec,
    assignments: TensorSpec,
    offsets: TensorSpec,
) -> None:
    """Sorts the tokens by expert, with a copy for each of a token's experts."""
    _buffers.check("activations", activations, DTYPES, tokens=None, channels=None)
    tokens, channels = activations.shape
    top_k = _top_k("assignments", assignments, INT32, tokens)
    _buffers.check("offsets", offsets, INT32, tokens=tokens, top_k=top_k)
    _buffers.check("mapped_slots", mapped_slots, INT32, tokens=tokens, top_k=top_k)
    _buffers.check(
        "moe_input", moe_input, [activations.dtype], rows=tokens * top_k, channels=channels
    )
    _buffers.check("expert_counts", expert_counts, INT32, experts=None)
    if expert_counts.numel() == 0:
        raise ValueError("expert_counts must have an element for each expert, and has none.")
    _buffers.check(
        "expert_count_cumsums", expert_count_cumsums, INT64, experts=expert_counts.size(0)
    )
    plan.lead_with(activations)
    inputs = activations, expert_counts, assignments, offsets
    with _buffers.writing(
        plan,
        inputs,
        moe_input=moe_input,
        expert_count_cumsums=expert_count_cumsums,
        mapped_slots=mapped_slots,
    ) as written:
        _moe.scatter(plan, *inputs, *written)


@planned_with_keywords
def moe_gather(
    plan: Plan,
    layer_output: TensorSpec,
    moe_output: TensorSpec,
    scores: TensorSpec,
    mapped_slots: TensorSpec,
    expert_count: TensorSpec,
    normalize_scales: bool,
) -> None:
    """Sums each token's results by their scores, and zeroes `expert_count` for the next layer."""
    _buffers.check("layer_output", layer_output, DTYPES, tokens=None, channels=None)
    tokens, channels = layer_output.shape
    top_k = _top_k("mapped_slots", mapped_slots, INT32, tokens)
    _buffers.check("scores", scores, _FLOAT32, tokens=tokens, top_k=top_k)
    _buffers.check(
        "moe_output", moe_output, [layer_output.dtype], rows=tokens * top_k, channels=channels
    )
    _buffers.check("expert_count", expert_count, INT32, experts=None)
    plan.lead_with(moe_output)
    inputs = moe_output, scores, mapped_slots
    with _buffers.writing(
        plan, inputs, layer_output=layer_output, expert_count=expert_count
    ) as written:
        _moe.gather(plan, *inputs, normalize_scales, *written)

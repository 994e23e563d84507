"""DeepSpeed's `random_ltd` op: the gathers and scatters of random layerwise token dropping.

An index that is out of range gathers zeros, and scatters nothing.
"""

import torch
from torch import Tensor

from opkiln._core import checks, in_place, overlap
from opkiln._core.plan import Plan
from opkiln._core.planning import planned
from opkiln._core.tensor_spec import AnyTensor, TensorSpec
from opkiln.ops import _tokens

__all__ = ["mask_gather_bert", "mask_gather_gpt", "token_gather", "token_scatter_", "token_sort_"]


def _check_rank(name: str, tensor: AnyTensor, layout: str, dtypes: object = None) -> None:
    checks.check(name, tensor, dtypes)  # type: ignore[arg-type]
    if tensor.dim() != layout.count(",") + 1:
        raise ValueError(f"{name} must be {layout}, not {tuple(tensor.shape)}.")


def _batch_first(
    name: str, tokens: TensorSpec, indices: TensorSpec, batch_first: bool
) -> TensorSpec:
    layout = "[batch, tokens, channels]" if batch_first else "[tokens, batch, channels]"
    _check_rank(name, tokens, layout)
    _check_rank("sorted_indices", indices, "[batch, kept]", _tokens.INDEX_DTYPES)
    tokens = tokens if batch_first else tokens.transpose(0, 1)
    if tokens.size(0) != indices.size(0):
        raise ValueError(
            f"{name} must have a batch of {indices.size(0)} like sorted_indices, not "
            f"{tokens.size(0)}; is batch_first right?"
        )
    return tokens


def token_sort_(unsorted_token_ids: Tensor, original_tokens: int) -> Tensor:
    """Sorts along the last dimension, in place. torch's sort has no limit on the length."""
    del original_tokens
    checks.check("unsorted_token_ids", unsorted_token_ids, _tokens.INDEX_DTYPES)
    return unsorted_token_ids.copy_(unsorted_token_ids.sort().values)


@planned
def _gather(
    plan: Plan, activations: TensorSpec, sorted_indices: TensorSpec, batch_first: bool
) -> TensorSpec:
    all_tokens = _batch_first("activations", activations, sorted_indices, batch_first)
    leading = sorted_indices.shape if batch_first else sorted_indices.shape[::-1]
    output = plan.new((*leading, all_tokens.size(2)), activations.dtype)
    chosen = output if batch_first else output.transpose(0, 1)
    all_tokens = _tokens.with_dense_tokens(plan, all_tokens)
    _tokens.move(plan, all_tokens, chosen, sorted_indices, scatters=False)
    return output


def token_gather(activations: Tensor, sorted_indices: Tensor, batch_first: bool) -> Tensor:
    return _gather(activations, sorted_indices, batch_first)


@planned
def _scatter(
    plan: Plan,
    all_activations: TensorSpec,
    layer_activations: TensorSpec,
    sorted_indices: TensorSpec,
    batch_first: bool,
) -> TensorSpec:
    chosen = _batch_first("layer_activations", layer_activations, sorted_indices, batch_first)
    checks.check("all_activations", all_activations, (chosen.dtype,))
    all_tokens = _batch_first("all_activations", all_activations, sorted_indices, batch_first)
    if chosen.shape[1:] != (sorted_indices.size(1), all_tokens.size(2)):
        raise ValueError(
            f"layer_activations must have {sorted_indices.size(1)} tokens of {all_tokens.size(2)} "
            f"channels, not {chosen.size(1)} of {chosen.size(2)}."
        )
    chosen, sorted_indices = (
        plan.copy(plan.new_like(each), each) if in_place.may_overlap(each, all_tokens) else each
        for each in (chosen, sorted_indices)
    )
    written, chosen = (_tokens.with_dense_tokens(plan, each) for each in (all_tokens, chosen))
    _tokens.move(plan, written, chosen, sorted_indices, scatters=True)
    if written is not all_tokens:
        plan.copy(all_tokens, written)
    plan.mark_written(all_activations)
    return all_activations


def token_scatter_(
    all_activations: Tensor, layer_activations: Tensor, sorted_indices: Tensor, batch_first: bool
) -> Tensor:
    """Writes the tokens into `all_activations` (a copy, if it is expanded), and returns it."""
    checks.check("all_activations", all_activations, None)
    if overlap.repeats_itself(all_activations):  # Autograd passes expanded gradients.
        all_activations = all_activations.contiguous()
    return _scatter(all_activations, layer_activations, sorted_indices, batch_first)


def _check_mask(mask: Tensor) -> None:
    _check_rank("dense_mask", mask, "[batch, 1, tokens, tokens]")
    if mask.size(1) != 1 or mask.size(2) != mask.size(3):
        raise ValueError(f"dense_mask must be [batch, 1, tokens, tokens], not {tuple(mask.shape)}.")


def mask_gather_gpt(dense_mask: Tensor, truncated_seq_len: int) -> Tensor:
    """Returns a copy of each mask's top left corner."""
    _check_mask(dense_mask)
    if not 0 <= truncated_seq_len <= dense_mask.size(3):
        raise ValueError(
            f"truncated_seq_len must be from 0 to {dense_mask.size(3)}, not {truncated_seq_len}."
        )
    corner = dense_mask.detach()[..., :truncated_seq_len, :truncated_seq_len]
    return corner.clone(memory_format=torch.contiguous_format)


def mask_gather_bert(dense_mask: Tensor, sorted_indices: Tensor) -> Tensor:
    """Returns [layers, batch, 1, kept, kept]: the rows and columns that each layer keeps."""
    _check_mask(dense_mask)
    _check_rank("sorted_indices", sorted_indices, "[layers, batch, kept]", _tokens.INDEX_DTYPES)
    layers, batch, kept = sorted_indices.shape
    output = dense_mask.new_empty((layers, batch, 1, kept, kept))
    for masks, indices in zip(output, sorted_indices, strict=True):
        rows = token_gather(dense_mask[:, 0], indices, True)
        masks[:, 0] = token_gather(rows.mT, indices, True).mT
    return output

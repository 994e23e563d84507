"""The two ends of a model: from a batch's ids to its rows, and from those to each last row."""

import torch

from opkiln._core.dtypes import DTYPES
from opkiln._core.plan import Plan
from opkiln._core.planning import planned_with_keywords
from opkiln._core.tensor_spec import TensorSpec
from opkiln.deepspeed._ops import _buffers
from opkiln.deepspeed._ops.ragged_device_ops import metadata
from opkiln.ops import _ragged


@planned_with_keywords
def ragged_embed(
    plan: Plan,
    embedded_tokens: TensorSpec,
    input_ids: TensorSpec,
    embedding_weight: TensorSpec,
    position_embedding_weight: TensorSpec | None,
    position_embed_offset: int,
    batch_metadata: TensorSpec,
    seq_metadata: TensorSpec,
    tokens_to_seq: TensorSpec,
    kv_ptrs: TensorSpec,
) -> None:
    """Looks up each id, and adds the row of its position plus the offset, or the nearest row."""
    batch = metadata.batch(batch_metadata, seq_metadata, tokens_to_seq, kv_ptrs)
    words, positions = tables = embedding_weight, position_embedding_weight
    _buffers.check("input_ids", input_ids, (torch.int32, torch.int64), tokens=None)
    _buffers.check("embedding_weight", words, DTYPES, vocabulary=None, width=None)
    tokens, width = input_ids.size(0), words.size(1)
    _buffers.check("embedded_tokens", embedded_tokens, DTYPES, tokens=tokens, width=width)
    if positions is not None:
        _buffers.check("position_embedding_weight", positions, DTYPES, positions=None, width=width)
        if positions.size(0) == 0:
            raise ValueError("position_embedding_weight must have a row, or be None.")
    if embedded_tokens.numel():
        with _buffers.writing(plan, tables, embedded_tokens=embedded_tokens) as (written,):
            _ragged.embed(plan, batch, input_ids, tables, position_embed_offset, written)


@planned_with_keywords
def gather_for_logits(
    plan: Plan,
    final_token_acts: TensorSpec,
    all_acts: TensorSpec,
    batch_metadata: TensorSpec,
    seq_metadata: TensorSpec,
) -> None:
    """Copies each sequence's last row."""
    batch = metadata.sequences(batch_metadata, seq_metadata)
    _buffers.check("all_acts", all_acts, DTYPES, tokens=None, width=None)
    width = all_acts.size(1)
    _buffers.check("final_token_acts", final_token_acts, DTYPES, sequences=None, width=width)
    if all_acts.numel():
        with _buffers.writing(plan, (all_acts,), final_token_acts=final_token_acts) as (written,):
            _ragged.last_rows(plan, batch, all_acts, written)

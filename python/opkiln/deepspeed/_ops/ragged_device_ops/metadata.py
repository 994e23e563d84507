"""Checks the shapes of the tensors that describe a batch. Their values may be on the GPU."""

from typing import Any

import torch

from opkiln.deepspeed._ops import _buffers
from opkiln.ops._ragged import Batch

INT32, INT64 = (torch.int32,), (torch.int64,)


def sequences(batch_metadata: Any, seq_metadata: Any) -> Batch:
    _buffers.check("batch_metadata", batch_metadata, INT32, fields=2)
    _buffers.check("seq_metadata", seq_metadata, INT32, sequences=None, fields=4)
    return Batch(batch_metadata, seq_metadata)


def batch(batch_metadata: Any, seq_metadata: Any, tokens_to_seq: Any, kv_ptrs: Any) -> Batch:
    _buffers.check("tokens_to_seq", tokens_to_seq, INT32, tokens=None)
    _buffers.check("kv_ptrs", kv_ptrs, INT64, sequences=None)
    checked = sequences(batch_metadata, seq_metadata)
    return checked._replace(sequence_of_token=tokens_to_seq, page_lists=kv_ptrs)

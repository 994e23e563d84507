"""Decides whether a batch can run, before the engine has changed any of its state."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from deepspeed.inference.v2.ragged import PlaceholderSequenceDescriptor
from deepspeed.inference.v2.scheduling_utils import SchedulingError, SchedulingResult
from torch import Tensor

_NEW = PlaceholderSequenceDescriptor()
_ID_DTYPES = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8


class Verdict(NamedTuple):
    result: Any
    reason: str = ""


def _check_sequences(uids: Sequence[Any], lengths: Sequence[int]) -> None:
    if any(isinstance(each, Tensor) for each in uids):  # It would hash by identity.
        raise TypeError("A uid must be an int or a string, not a tensor; call tolist().")
    if len(set(uids)) != len(uids):
        twice = next(uid for uid in uids if uids.count(uid) > 1)
        raise ValueError(f"Sequence {twice} is in the batch twice; join its tokens.")
    if min(lengths, default=1) < 1:
        raise ValueError(f"Each sequence needs one new token or more, not {min(lengths)}.")


def verdict(engine: Any, uids: Sequence[Any], lengths: Sequence[int]) -> Verdict:
    _check_sequences(uids, lengths)
    limits, model, state = engine._config.state_manager, engine._model, engine._state_manager
    if len(uids) > limits.max_ragged_sequence_count:
        return Verdict(
            SchedulingResult.BatchSequenceLimitExceeded,
            f"The batch has {len(uids)} sequences, and max_ragged_sequence_count is "
            f"{limits.max_ragged_sequence_count}; split it",
        )
    if sum(lengths) > limits.max_ragged_batch_size:
        return Verdict(
            SchedulingResult.BatchTokenLimitExceeded,
            f"The batch has {sum(lengths)} tokens, and max_ragged_batch_size is "
            f"{limits.max_ragged_batch_size}; raise that, or put a prompt in pieces",
        )
    sequences = [state.get_sequence(uid) or _NEW for uid in uids]
    if (
        tracked := state.n_tracked_sequences + sequences.count(_NEW)
    ) > limits.max_tracked_sequences:
        return Verdict(
            SchedulingResult.EngineSequenceLimitExceeded,
            f"The engine would hold {tracked} sequences, and max_tracked_sequences is "
            f"{limits.max_tracked_sequences}; flush some",
        )
    longest, page_size, needed = model.max_sequence_length, model.attn.kv_block_size, 0
    for uid, sequence, length in zip(uids, sequences, lengths, strict=True):
        if (total := sequence.seen_tokens + length) > longest:
            return Verdict(
                SchedulingResult.SequenceTokenLimitExceeded,
                f"Sequence {uid} would have {total} tokens, and the model takes {longest}",
            )
        # A batch that failed midway may have left a sequence more blocks than it needs.
        needed += max(-(-total // page_size) - sequence.cur_allocated_blocks, 0)
    if needed > (free := int(state.free_blocks[0])):
        return Verdict(
            SchedulingResult.KVCacheLimitExceeded,
            f"The batch needs {needed} more blocks of the KV cache, which has {free} free; flush "
            "a sequence, or enlarge memory_config",
        )
    return Verdict(SchedulingResult.Success)


def _as_ids(uid: Any, tokens: Any) -> Tensor:
    """Takes a list, or a tensor on any device. A tokenizer's has a batch of one around the ids."""
    if not isinstance(tokens, Tensor):
        try:
            tokens = torch.as_tensor(tokens)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"Sequence {uid} needs token ids, not {tokens!r:.40}.") from error
    if tokens.numel() == 0 or tokens.numel() != (tokens.shape or [1])[-1]:
        raise ValueError(f"Sequence {uid} needs a row of token ids, not {tuple(tokens.shape)}.")
    if tokens.dtype not in _ID_DTYPES:
        raise TypeError(f"Sequence {uid} needs integers as token ids, not {tokens.dtype}.")
    ids: Tensor = tokens if tokens.dim() == 1 else tokens.flatten()
    return ids if ids.is_cpu else ids.cpu()


def admit(
    engine: Any, batch_uids: Iterable[Any], batch_tokens: Iterable[Any]
) -> tuple[list[Any], list[Tensor]]:
    """Returns the uids, and their ids as vectors on the host, or raises if they cannot run."""
    uids, rows = list(batch_uids), list(batch_tokens)
    if len(uids) != len(rows) or not uids:
        raise ValueError(
            f"A batch needs one uid or more, and tokens for each, not {len(uids)} and {len(rows)}."
        )
    rows = list(map(_as_ids, uids, rows))

    result, reason = verdict(engine, uids, [each.numel() for each in rows])
    if reason:
        error = SchedulingError(result)
        error.args = (f"{error}. {reason}.",)
        raise error
    vocabulary, (lowest, highest) = engine._model.vocab_size, map(int, torch.cat(rows).aminmax())
    if lowest < 0 or highest >= vocabulary:
        bad = lowest if lowest < 0 else highest
        uid = next(uid for uid, ids in zip(uids, rows, strict=True) if bad in ids.tolist())
        raise ValueError(f"Sequence {uid} has the token id {bad}, outside 0 to {vocabulary - 1}.")
    return uids, rows

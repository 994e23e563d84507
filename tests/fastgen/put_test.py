"""`put` takes tokens as people have them, and a batch that it refuses leaves no trace."""

import contextlib

import pytest
import torch

from tests.fastgen import models
from tests.fastgen.models import Conversation


def ids(count):
    return torch.ones(count, dtype=torch.int64)


def state(engine):
    sequences = engine._state_manager.tracked_sequences.items()
    return int(engine.free_blocks[0]), {uid: each.seen_tokens for uid, each in sequences}


def test_a_batch_that_does_not_fit_is_refused_and_the_engine_goes_on(gpu, tmp_path):
    from deepspeed.inference.v2.scheduling_utils import SchedulingError, SchedulingResult

    exact = models.saved("llama", tmp_path, max_position_embeddings=200)
    engine = models.engine(tmp_path, 3, max_tracked_sequences=4)
    talk = Conversation(engine, exact)
    talk.put({0: 120, 1: 3})
    before = state(engine)
    for lengths, result, message in [
        ({2: 1, 0: 9}, "KVCache", "needs 2 more blocks of the KV cache, which has 1 free"),
        ({2: 100, 1: 61}, "BatchToken", "161 tokens, and max_ragged_batch_size is 160"),
        (dict.fromkeys(range(5), 1), "BatchSequence", "max_ragged_sequence_count is 4"),
        ({2: 1, 3: 1, 4: 1}, "EngineSequence", "5 sequences, and max_tracked_sequences is 4"),
        (
            {2: 1, 0: 81},
            "SequenceToken",
            "Sequence 0 would have 201 tokens, and the model takes 200",
        ),
    ]:
        result = SchedulingResult[f"{result}LimitExceeded"]
        assert engine.can_schedule(lengths.keys(), lengths.values()) is result
        for do_checks in (True, False):
            with pytest.raises(SchedulingError, match=message) as raised:
                engine.put(list(lengths), [ids(each) for each in lengths.values()], do_checks)
            assert (raised.value.result, state(engine)) == (result, before)
    assert engine.can_schedule([0, 1], [80, 80]) is SchedulingResult.Success
    talk.put({0: 80, 1: 1})
    talk.flush(0)
    talk.put({2: 130, 1: 1})


def test_bad_tokens_are_refused_and_the_engine_goes_on(gpu, tmp_path):
    exact = models.saved("llama", tmp_path)
    talk = Conversation(engine := models.engine(tmp_path), exact)
    talk.put({0: 5})
    before = state(engine)
    for uids, tokens, message in [
        ([1, 0], [ids(2), [4, 101]], "Sequence 0 has the token id 101, outside 0 to 100"),
        ([1, 0], [ids(2), [-100]], "Sequence 0 has the token id -100"),
        ([1, 0], [ids(2), ids(0)], r"Sequence 0 needs a row of token ids, not \(0,\)"),
        ([1], [ids(4).view(2, 2)], r"not \(2, 2\)"),
        ([1], [torch.ones(3)], "needs integers as token ids, not torch.float32"),
        ([1], ["Hello"], "needs token ids, not 'Hello'"),
        ([1, 1], [ids(1), ids(1)], "Sequence 1 is in the batch twice"),
        (torch.tensor([0]), [ids(1)], "not a tensor; call tolist"),
        ([1, 2], [ids(1)], "tokens for each, not 2 and 1"),
        ([], [], "one uid or more"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            engine.put(uids, tokens)
        assert state(engine) == before
    talk.put({0: 1, 1: 4})


def test_every_form_of_the_same_tokens_gives_the_same_logits(gpu, tmp_path):
    models.saved("llama", tmp_path)
    engine, prompt = models.engine(tmp_path), torch.tensor([5, 9, 2])
    expected = engine.put([0, 1], [prompt, prompt[:1]])
    for uids, tokens in [
        (iter([2, 3]), iter([[5, 9, 2], 5])),
        (["a", "b"], [prompt[None], prompt[0]]),
        (range(4, 6), [gpu.on_gpu(prompt), prompt[:1].int().numpy()]),
    ]:
        assert torch.equal(engine.put(uids, tokens), expected)
    assert set(state(engine)[1]) == {0, 1, 2, 3, "a", "b", 4, 5}


def test_batches_may_queue_up_and_keep_their_logits(gpu, tmp_path):
    exact = models.saved("llama", tmp_path)
    talk = Conversation(models.engine(tmp_path), exact)
    talk.put({0: 7, 1: 2})  # Loading the kernels would wait for the GPU.
    # The mock cannot hold back torch's own work, so only a real GPU lets the host run ahead.
    with gpu.busy() if gpu.device.type == "cuda" else contextlib.nullcontext():
        checks = [talk.start({0: 5 + each, 1: 2}) for each in range(4)]
    for check in checks:
        check()


def test_longrope_stops_where_transformers_would_change_its_frequencies(gpu, tmp_path):
    exact = models.saved("phi4-mini", tmp_path)
    talk = Conversation(models.engine(tmp_path), exact)
    assert talk.engine.query(0, 200, 8) == (160, 2)
    talk.put({0: 160})
    assert talk.engine.query(0, 1, 8) == (0, 0)
    assert talk.engine._policy._checkpoint_engine.model_config.max_seq_length == 160  # For MII.
    with pytest.raises(RuntimeError, match="161 tokens, and the model takes 160"):
        talk.put({0: 1})

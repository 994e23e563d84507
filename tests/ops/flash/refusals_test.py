"""Flash attention names the argument that it cannot take, before it launches or writes anything."""

import pytest
import torch

from opkiln.ops import _flash
from tests.support import flash
from tests.support.flash import integers

pytestmark = pytest.mark.launches_nothing


def halves(*shape):
    return torch.ones(shape, dtype=torch.float16)


def assert_refused(gpu, function, given, message):
    placed = flash.mapped(gpu.on_gpu, given)
    with pytest.raises((TypeError, ValueError), match=message):
        function(**placed)
    for name, tensor in given.items():
        assert not torch.is_tensor(tensor) or torch.equal(placed[name].cpu(), tensor)


DENSE = {"query": halves(1, 5, 4, 8), "key": halves(1, 7, 2, 8), "value": halves(1, 7, 2, 8)}
PACKED = {"query_offsets": integers(0, 5), "key_offsets": integers(0, 7)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": halves(5, 4, 8)}, r"query must be \[batch, length, heads, head_size\]"),
        ({"query": [1.0], "dropout": 0.5}, "query must be a tensor, not list"),
        ({"query": halves(2, 5, 4, 8)}, "key must have query's batch of 2, not 1"),
        ({"query": halves(1, 5, 3, 8)}, "The 2 heads of key must divide query's 3"),
        ({"key": halves(1, 7, 2, 16)}, "key must have query's head size of 8, not 16"),
        ({"value": halves(1, 6, 2, 8)}, "value must have the batch, length and heads of key"),
        ({"value": halves(1, 7, 2, 264)}, "value must have a head size from 1 to 256, not 264"),
        ({"window": (-1, 0)}, "window must be at least 0, or None for no bound, not -1"),
        ({"window": (1.5, 0)}, r"window must be an integer, not 1\.5"),
        ({"mask": halves(5, 6)}, r"mask must broadcast to .* \(1, 4, 5, 7\), and \(5, 6\)"),
        ({"key_mask": halves(7).bool()}, r"key_mask must have the shape \(1, 7\)"),
        ({"key_mask": halves(1, 7).bool(), **PACKED}, "Packed sequences take no mask"),
        ({"mask": halves(5, 7), **PACKED}, "Packed sequences take no mask"),
        ({"query_offsets": integers(0, 5)}, "query_offsets and key_offsets go together"),
        (PACKED | {"key_offsets": torch.tensor([0, 7])}, "key_offsets must be int32"),
        (PACKED | {"key_offsets": integers(0, 3, 7)}, r"key_offsets must have the shape \(2,\)"),
        (PACKED | {"query_offsets": integers()}, "cannot be empty"),
        ({"slopes": halves(4)}, "slopes must be float32"),
        ({"slopes": torch.ones(2, 4)}, r"slopes must have the shape \(1, 4\)"),
        ({"sinks": halves(2)}, r"sinks must have the shape \(4,\)"),
        ({"softcap": -1.0}, "softcap must be positive"),
        ({"softcap": 1e-50}, "softcap must be at least 1e-6"),
        ({"scale": torch.ones(())}, "scale must be a number, not a tensor"),
        ({"dropout": -0.5}, "dropout must be from 0 to 1"),
        ({"dropout": 0.5, "seed": torch.tensor([1, 2])}, "seed must be one int64"),
    ],
)
def test_attention(gpu, change, message):
    assert_refused(gpu, _flash.attention, DENSE | change, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"output_grad": halves(1, 4, 4, 8)}, r"output_grad must have the shape \(1, 5, 4, 8\)"),
        ({"lse": torch.ones(1, 5, 4)}, r"lse must have the shape \(1, 4, 5\)"),
        ({"lse": halves(1, 4, 5)}, "lse must be float32"),
        ({"dropout": 0.5}, "seed must be the one that the forward pass"),
    ],
)
def test_the_backward_pass(gpu, change, message):
    saved = {"output_grad": DENSE["query"], "output": DENSE["query"], "lse": torch.ones(1, 4, 5)}
    assert_refused(gpu, _flash.attention_backward, DENSE | saved | change, message)


APPEND = {
    "query": halves(2, 1, 4, 8),
    **dict.fromkeys(["key_cache", "value_cache"], 0 * halves(2, 7, 2, 8)),
    **dict.fromkeys(["key", "value"], halves(2, 1, 2, 8)),
    "lengths": integers(1, 2),
}
TABLE = {"block_table": integers([0], [1])}


def tables(*shape):
    return dict.fromkeys(["cos", "sin"], halves(*shape))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"value": None}, "key needs value"),
        ({"key": None}, "value needs key"),
        ({"lengths": None}, "key needs lengths"),
        ({"lengths": integers(1)}, r"lengths must have the shape \(2,\)"),
        ({"lengths": torch.tensor([1, 2])}, "lengths must be int32"),
        ({"key": halves(2, 1, 4, 8)}, r"key must have the shape \(2, 1, 2, 8\)"),
        (dict.fromkeys(["key", "value"], halves(2, 8, 2, 8)), "the cache holds only 7"),
        ({"key_cache": torch.ones(2, 7, 2, 8)}, "key_cache must be float16"),
        (dict.fromkeys(["key_cache", "value_cache"], halves(1, 7, 2, 8)), "each of 2 sequences"),
        ({"block_table": integers([0])}, "block_table must have a row for each of 2"),
        (TABLE | {"cache_index": integers(0, 1)}, "cache_index cannot go with block_table"),
        (TABLE | {"left_padding": integers(0, 1)}, "left_padding cannot go with block_table"),
        ({"cos": halves(7, 4)}, "cos needs sin"),
        (tables(7, 5), "cos must have from 1 to 4 columns"),
        (tables(6, 4), "cos must have a row for each of the cache's 7 positions"),
        ({"splits": -1}, "splits must be positive"),
    ],
)
def test_an_append(gpu, change, message):
    assert_refused(gpu, _flash.attend_to_cache, APPEND | change, message)


@pytest.mark.parametrize(
    ("views", "message"),
    [
        (lambda x: (x[0], x[0]), "key_cache and value_cache are both written"),
        (lambda x: (x[0], x[1, :1].expand(2, 7, 2, 8)), "value_cache is written, but its elements"),
        (lambda x: (x[0], x[1].view(2, 7, 8, 2).mT), "value_cache is written in place, so each"),
    ],
)
def test_caches_that_cannot_be_written(gpu, views, message):
    buffer = gpu.on_gpu(0 * halves(2, 2, 7, 2, 8))
    caches = dict(zip(("key_cache", "value_cache"), views(buffer), strict=True))
    with pytest.raises(ValueError, match=message):
        _flash.attend_to_cache(**flash.mapped(gpu.on_gpu, APPEND) | caches)
    assert not buffer.any()

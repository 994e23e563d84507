"""`layers.rotary`, which computes with torch on every device."""

import pickle

import pytest
import torch

from opkiln.flash_attn.layers import rotary
from tests.flash_attn import reference
from tests.support.tensors import DTYPES, assert_accurate

LENGTH = 5
OFFSETS = [0, 3, torch.tensor([4, 1], dtype=torch.int32)]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def positions_from(offsets):
    return torch.as_tensor(offsets).view(-1, 1) + torch.arange(LENGTH)


def check(ours, expected, x, is_in_place):
    """The reference rounds once, so in the dtype of `x` it is as good as a result can be."""
    upstream, columns = torch.randn_like(x), []
    for function, dtype in [(ours, x.dtype), (expected, torch.float64), (expected, x.dtype)]:
        leaf = x.to(dtype, copy=True).requires_grad_()
        output = function(leaf)
        columns.append([output.detach(), *torch.autograd.grad(output, leaf, upstream.to(dtype))])
        if function is ours:
            assert torch.equal(leaf, output if is_in_place else x)
    for triple in zip(*columns, strict=True):
        assert_accurate(*triple)
    plain = x.clone()
    assert (ours(plain) is plain) == is_in_place
    assert torch.equal(plain, columns[0][0] if is_in_place else x)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("offsets", OFFSETS, ids=str)
@pytest.mark.parametrize(("interleaved", "inplace", "pairs"), [(False, False, 6), (True, True, 4)])
def test_a_batch(dtype, offsets, interleaved, inplace, pairs):
    cos, sin = reference.tables(9, pairs, dtype)
    check(
        lambda x: rotary.apply_rotary_emb(x, cos, sin, interleaved, inplace, offsets),
        lambda x: reference.rotated(x, cos, sin, positions_from(offsets), interleaved),
        torch.randn(2, LENGTH, 3, 12).to(dtype),
        inplace,
    )


@pytest.mark.parametrize(
    ("offsets", "positions"), [(1, [1, 2, 1, 2, 3]), (torch.tensor([4, 9, 0]), [4, 5, 0, 1, 2])]
)
def test_packed_sequences(offsets, positions):
    (cos, sin), starts = reference.tables(9, 4), reference.offsets([2, 0, 3])
    check(
        lambda x: rotary.apply_rotary_emb(x, cos, sin, False, False, offsets, starts, 3),
        lambda x: reference.rotated(x, cos, sin, torch.tensor(positions), False),
        torch.randn(5, 2, 8).half(),
        False,
    )


@pytest.mark.parametrize("shape", [(3, 2), (6,)])
def test_stacked_queries_and_keys_with_tables_of_their_own(shape):
    tables, heads = [reference.tables(9, 4) for _ in range(2)], None if len(shape) == 2 else 4

    def expected(qkv):
        *qk, v = qkv.flatten(2, -2).split([4, 1, 1] if heads else 2, 2)
        qk = [reference.rotated(qk[at], *tables[at], positions_from(2), True) for at in range(2)]
        return torch.cat([*qk, v], 2).view(qkv.shape)

    check(
        lambda qkv: rotary.apply_rotary_emb_qkv_(qkv, *tables[0], *tables[1], True, 2, heads),
        expected,
        torch.randn(2, LENGTH, *shape, 8).half(),
        True,
    )


def test_views_of_one_tensor_are_rotated_in_place_one_after_the_other():
    cos, sin = reference.tables(LENGTH, 4)
    qk = torch.randn(2, 1, LENGTH, 2, 8, requires_grad=True)
    ours = [rotary.apply_rotary_emb(each, cos, sin, inplace=True) for each in (2 * qk).unbind()]
    expected = reference.rotated(2 * qk, cos, sin, positions_from(0), False)
    results = [
        (each, *torch.autograd.grad(each.sum(), qk)) for each in (torch.stack(ours), expected)
    ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("scale_base", [None, 16])
def test_the_module_makes_its_tables_in_float32_and_lengthens_them(scale_base):
    module = rotary.RotaryEmbedding(8, base=100, scale_base=scale_base).bfloat16()
    module(torch.zeros(1, 2, 3, 1, 12))
    q, kv = torch.randn(2, LENGTH, 2, 12), torch.randn(2, LENGTH, 2, 1, 12)
    ours = module(q.clone(), kv.clone(), seqlen_offset=35)

    rows, shares = torch.arange(40.0).double()[:, None], torch.arange(4).double() / 4
    angles, growth = rows * 100**-shares, 1
    if scale_base:
        growth = ((shares + 0.4) / 1.4) ** ((rows - 20) / scale_base)
    for x, factor in [(q, growth), (kv[:, :, 0], 1 / growth)]:
        tables = angles.cos() * factor, angles.sin() * factor
        x.copy_(reference.rotated(x, *tables, positions_from(35), False))
    torch.testing.assert_close(ours, (q, kv), rtol=1e-5, atol=1e-4)
    assert module.state_dict() == {}


def test_a_pickled_module_names_only_the_public_path():
    module, qkv = rotary.RotaryEmbedding(8), torch.randn(1, LENGTH, 3, 1, 8)
    expected = module(qkv.clone())
    saved = pickle.dumps(module, protocol=2)
    assert saved.count(b"opkiln") == saved.count(b"opkiln.flash_attn.layers.rotary\n") == 1
    assert torch.equal(pickle.loads(saved)(qkv), expected)


def test_a_rotation_in_place_compiles_to_one_graph():
    cos, sin = reference.tables(LENGTH, 4)
    compiled = torch.compile(rotary.apply_rotary_emb_kv_, fullgraph=True, backend="aot_eager")

    def expected(kv):
        k = reference.rotated(kv[:, :, 0], cos, sin, positions_from(0), False)
        return torch.stack([k, kv[:, :, 1]], 2)

    check(lambda kv: compiled(kv, cos, sin), expected, torch.randn(2, LENGTH, 2, 1, 8), True)


def test_refusals():
    x, (cos, sin) = torch.zeros(2, LENGTH, 4, 8), reference.tables(6, 4)
    with pytest.raises(ValueError, match="cos and sin must have 7 rows"):
        rotary.apply_rotary_emb(x, cos, sin, seqlen_offsets=2)
    with pytest.raises(ValueError, match="cos must have at most 3 columns"):
        rotary.apply_rotary_emb(x[..., :6], cos, sin)
    with pytest.raises(ValueError, match="num_heads_q must leave"):
        rotary.apply_rotary_emb_qkv_(x, cos, sin, num_heads_q=1)
    with pytest.raises(ValueError, match="Pass max_seqlen"):
        rotary.RotaryEmbedding(8)(x, seqlen_offset=torch.zeros(2, dtype=torch.int32))

"""FastGen's ops, on a prompt and a single token in one batch, against the formulas in float64."""

import torch
from torch import Tensor

from opkiln._core.dtypes import DTYPE_NAMES
from opkiln.deepspeed._ops import ragged_device_ops as op
from opkiln.deepspeed._ops.ragged_ops import allocate_view_on
from opkiln.selftest._check import Check, Checks

# Five new tokens, and then one more of a sequence that has eleven.
_SEQUENCES, _POSITIONS = [[0, 5, 0, 0], [5, 1, 11, 0]], [0, 1, 2, 3, 4, 11]
_PAGES, _PAGE_SIZE, _SIZE = [[1, 0], [2, 0]], 8, 32


def _batch(pages: Tensor, device: torch.device) -> list[Tensor]:
    words = [torch.tensor(each).int() for each in ([6, 2], _SEQUENCES, [0] * 5 + [1])]
    addresses = torch.tensor([each.data_ptr() for each in pages])
    return [each.to(device, copy=True) for each in (*words, addresses)]


def _turned(heads: Tensor) -> Tensor:
    """With frequencies of one, every pair turns by as many radians as its position."""
    turns = (1j * torch.tensor(_POSITIONS).double()).exp()[:, None]
    pairs = torch.complex(*heads.chunk(2, -1)) * turns
    return torch.cat([pairs.real, pairs.imag], -1)


def ragged(device: torch.device) -> Checks:
    pages = torch.tensor(_PAGES).int().to(device, copy=True)
    batch = _batch(pages, device)
    for dtype, name in DTYPE_NAMES.items():
        tokens = torch.randn(3, 6, _SIZE).to(dtype)
        past = torch.randn(3, _PAGE_SIZE, 2, 1, _SIZE).to(dtype)
        placed, cache = tokens.to(device, copy=True), past.to(device, copy=True)
        ones = torch.ones(_SIZE // 2).to(device, copy=True)
        op.kv_trained_rotary_embeddings(cache, *placed, ones, *batch)
        query, key, value = tokens.double()
        yield Check(f"ragged RoPE {name}", placed[0], _turned(query), 1e-5)
        expected = past.double()
        expected[[1] * 5 + [0], [0, 1, 2, 3, 4, 3], :, 0] = torch.stack([_turned(key), value], 1)
        yield Check(f"ragged cache {name}", cache, expected, 1e-5)

        atoms = torch.empty(2, 8, dtype=torch.int32)
        op.build_atoms(atoms, batch[0].cpu(), batch[1].cpu(), batch[3].cpu(), 64, _PAGE_SIZE)
        output = torch.empty_like(placed[0])
        atoms = atoms.to(device, copy=True)
        op.flash_attn_by_atoms(output, placed[0], *cache.unbind(2), atoms, 0.2, True)
        keys, values = cache.cpu().double()[_PAGES[1]].view(-1, 2, _SIZE)[:12].unbind(1)
        expected = (keys @ placed[0, 5].cpu().double() * 0.2).softmax(0) @ values
        yield Check(f"paged attention {name}", output[5], expected, 2 * torch.finfo(dtype).eps)


def ragged_device_ops(device: torch.device) -> Checks:
    batch = _batch(torch.tensor(_PAGES), device)  # These two functions read no pages.
    words, positions, ids = torch.randn(9, 40), torch.randn(14, 40), torch.randint(9, (6,))
    rows, last = (torch.zeros(count, 40).to(device, copy=True) for count in (6, 2))
    op.ragged_embed(
        rows, *(each.to(device, copy=True) for each in (ids, words, positions)), 2, *batch
    )
    op.gather_for_logits(last, rows, *batch[:2])
    expected = words.double()[ids] + positions[2:][_POSITIONS]
    yield Check("ragged_device_ops, embedding", rows, expected)
    yield Check("ragged_device_ops, last rows", last, expected[[4, 5]])


def ragged_ops(device: torch.device) -> Checks:
    values = torch.randn(4, 3)
    view = allocate_view_on(torch.empty(2, 3), values.view(torch.uint8), 12)
    yield Check("ragged_ops", view, values[1:3].double())

"""Launches the FlashAttention-2 kernels in kernels/attention, on checked, non-empty tensors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opkiln._core import checks, launch
from opkiln._core.dtypes import DTYPE_CODES
from opkiln._core.launch import address
from opkiln._placement import Placement

PANEL = 64  # A block of threads takes a panel of this many queries or keys.
HEAD_SIZES = (32, 64, 128)  # The compiled head sizes. A smaller head runs as the next one up.

_WARPS = 4  # The warps (AMD's waves) in a block.
# `pair_grads` gets this many blocks for each processor, so that few idle while the last ones run.
_BLOCKS_PER_PROCESSOR = 8


class AttentionArgs(NamedTuple):
    """The arguments of `torch.ops.opkiln.attention`, in the order of its schema."""

    query: Tensor  # [batches, sequences, queries, heads, head_size]
    key: Tensor  # [batches, sequences, keys, heads, head_size]
    value: Tensor
    # In the biases and the layout, a dimension of size 1 is broadcast.
    mask_bias: Tensor | None  # [batches, sequences, 1, 1, keys]
    pair_bias: Tensor | None  # [batches, 1, heads, queries, keys]
    layout: Tensor | None  # bool [heads, blocks of queries, blocks of keys]
    block_size: int
    scale: float

    @property
    def mask_shape(self) -> tuple[int, ...]:
        return *self.key.shape[:2], 1, 1, self.key.shape[2]

    @property
    def pair_shape(self) -> tuple[int, ...]:
        batches, _, queries, heads, _ = self.query.shape
        return batches, 1, heads, queries, self.key.shape[2]


def _panels(length: int) -> int:
    return -(-length // PANEL)


def _strides(tensor: Tensor) -> list[int]:
    return [
        0 if size == 1 else step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    ]


class _Passes:
    """The launches of one call. The object keeps alive the temporary tensors that they read."""

    def __init__(self, place: Placement, args: AttentionArgs, output_grad: Tensor | None) -> None:
        self._place, self._args = place, args
        dtype = checks.dtype_name("query", args.query)
        # The warp size is known only if the wheel has code for this GPU; the lookup raises if not.
        place.device.kernel("attention", "attention_list_visits")
        self._threads = _WARPS * place.device.wave_size
        self._new = args.query.new_empty
        self.batches, self.sequences, self.queries, self.heads, size = args.query.shape
        self.keys = args.key.size(2)
        self.head_size = next(each for each in HEAD_SIZES if each >= size)
        self._suffix = f"{dtype}_{self.head_size}"
        self._kept: list[Tensor] = []

        self._fields = [self.sequences, self.heads, self.queries, self.keys, size, args.scale]
        for tensor in (*args[:3], output_grad):
            if tensor is None:
                self._fields += [0] * 5
            else:
                tensor = self._keep(checks.aligned(tensor))
                self._fields += tensor.data_ptr(), *tensor.stride()[:4]
        self._fields += self._arrange_mask()

    def _keep(self, tensor: Tensor) -> Tensor:
        self._kept.append(tensor)
        return tensor

    def _arrange(
        self, name: str, grid: tuple[int, int], bias: Tensor | None, arranged: Tensor, *fields: int
    ) -> None:
        """Copies a bias into the kernels' order. `fields` are ArrangeBias's strides and sizes."""
        dtypes = 0 if bias is None else DTYPE_CODES[bias.dtype], DTYPE_CODES[arranged.dtype]
        fields = address(bias), *fields, *dtypes, arranged.data_ptr()
        launch.on_gpu(self._place, f"attention_arrange_{name}", *grid, "ArrangeBias", fields)

    def _arrange_mask(self) -> tuple[int, int]:
        bias, panels = self._args.mask_bias, _panels(self.keys)
        bias = None if bias is None else self._keep(bias.resolve_neg())
        rows = 1 if bias is None else self.batches * self.sequences
        arranged = self._keep(self._new((rows, panels * PANEL), dtype=torch.float32))
        outer, inner, _, _, column = [0] * 5 if bias is None else _strides(bias)
        fields = outer, inner, 0, column, self.sequences, 1, self.keys
        self._arrange("mask", (rows * panels, PANEL), bias, arranged, *fields)
        return arranged.data_ptr(), _strides(arranged)[0]

    def _arrange_pairs(self, rows: int, columns: int, order: int) -> list[int]:
        if self._args.pair_bias is None:
            return [0, 0, 0]
        bias = self._keep(self._args.pair_bias.resolve_neg())
        outer, _, inner, *steps = _strides(bias)
        batches, heads = self.batches if outer else 1, self.heads if inner else 1
        panels = _panels(rows) * _panels(columns)
        arranged = self._keep(self._new((batches, heads, panels * PANEL**2)))
        fields = outer, inner, *steps[::order], heads, rows, columns
        self._arrange("pairs", (batches * heads * panels, self._threads), bias, arranged, *fields)
        return [arranged.data_ptr(), *_strides(arranged)[:2]]

    def _list_visits(self, rows: int, columns: int, order: int) -> list[int]:
        """Builds the index of active blocks: the panels that each panel of rows attends to."""
        if (layout := self._args.layout) is None:
            return [0, 0, 0]
        shape = len(layout), _panels(rows), 1 + _panels(columns)
        lists = self._keep(self._new(shape, dtype=torch.int32))
        head_stride, *steps = layout.stride()
        fields = layout.data_ptr(), head_stride, *steps[::order], rows, columns
        fields += self._args.block_size, lists.data_ptr()
        grid = len(layout) * _panels(rows), self._threads // _WARPS
        launch.on_gpu(self._place, "attention_list_visits", *grid, "ListVisits", fields)
        return [lists.data_ptr(), 0, _strides(lists)[0]]

    def arranged(self, *, by_key: bool = False) -> list[int]:
        """Returns the fields of the pair bias and block index, with a row per query or per key."""
        shape = (self.keys, self.queries, -1) if by_key else (self.queries, self.keys, 1)
        return self._arrange_pairs(*shape) + self._list_visits(*shape)

    def run(self, name: str, blocks_per_head: int, *fields: Any) -> None:
        """Launches one pass. `fields` are those of the Attention struct from `pair_bias` on."""
        blocks = self.batches * self.heads * blocks_per_head
        name, fields = f"attention_{name}_{self._suffix}", (*self._fields, *fields)
        launch.on_gpu(self._place, name, blocks, self._threads, "Attention", fields)


def forward(place: Placement, args: AttentionArgs, output: Tensor, statistics: Tensor) -> None:
    """Writes `output`, and the softmax `statistics` that the backward pass reads."""
    passes = _Passes(place, args, None)
    results = output.data_ptr(), 0, 0, 0, statistics.data_ptr(), 0, 0, 0, 0
    passes.run("forward", passes.sequences * _panels(passes.queries), *passes.arranged(), *results)


def backward(
    place: Placement,
    args: AttentionArgs,
    output: Tensor,
    statistics: Tensor,
    output_grad: Tensor,
    wants_mask_grad: bool,
    wants_pair_grad: bool,
) -> list[Tensor | None]:
    """Returns the five gradients. Those of the biases are float32, and not yet broadcast back."""
    passes = _Passes(place, args, output_grad)
    batches, sequences, heads = passes.batches, passes.sequences, passes.heads
    down, across = _panels(passes.queries), _panels(passes.keys)
    wanted_blocks = _BLOCKS_PER_PROCESSOR * place.device.processors
    chunks = min(-(-wanted_blocks // (batches * heads * down * across)), sequences)

    grads = [each.new_empty(each.shape) for each in args[:3]]
    deltas = statistics.new_empty((batches, sequences, heads, down * PANEL))
    mask_grad = pair_grad = None
    if wants_mask_grad:
        mask_grad = statistics.new_empty((batches, sequences, heads, 1, passes.keys))
    if wants_pair_grad:
        new = statistics.new_empty if args.layout is None else statistics.new_zeros
        pair_grad = new((batches, chunks, heads, passes.queries, passes.keys))
    output, statistics = (
        checks.aligned(output.contiguous()),
        checks.aligned(statistics.contiguous()),
    )
    results = *map(address, (output, *grads, statistics, deltas, mask_grad, pair_grad)), chunks

    by_query = passes.arranged()
    passes.run("query_grads", sequences * down, *by_query, *results)
    key_blocks = sequences * across * (2 if passes.head_size > 64 else 1)
    passes.run("key_grads", key_blocks, *passes.arranged(by_key=True), *results)
    if pair_grad is not None:
        passes.run("pair_grads", chunks * down * 2 * across, *by_query, *results)
        pair_grad = pair_grad.sum(1, keepdim=True) if chunks > 1 else pair_grad
    return [*grads, None if mask_grad is None else mask_grad.sum(2, keepdim=True), pair_grad]

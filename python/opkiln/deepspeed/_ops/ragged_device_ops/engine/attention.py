"""A model's attention, with each layer's own window and RoPE, as one plan of two launches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from opkiln._core.dtypes import ceil_div
from opkiln._core.plan import Plan
from opkiln._core.planning import planned
from opkiln._core.tensor_spec import TensorSpec
from opkiln.deepspeed._ops.ragged_device_ops import atoms, kv_cache
from opkiln.ops import _ragged


class Layer(NamedTuple):
    rotation: _ragged.Rotation | None
    window: int | None  # The keys that a query sees, its own included.


@planned
def _list_pages(
    plan: Plan, sequences: TensorSpec, page_lists: TensorSpec, page_size: int, most_pages: int
) -> list[TensorSpec]:
    first_rows, new, cached = (sequences.select(1, each) for each in range(3))
    runs = _ragged.Runs(first_rows, new, cached, page_lists)
    return _ragged.list_pages(plan, runs, page_size, most_pages)


@planned
def _attend(
    plan: Plan,
    buffer: TensorSpec,
    qkv: TensorSpec,
    cache: TensorSpec,
    layer: Layer,
    scale: float,
    metadata: tuple[TensorSpec, ...],
    pages: list[TensorSpec],
) -> TensorSpec:
    width, key_width = buffer.size(1), cache.size(3) * cache.size(4)
    query = qkv.narrow(1, 0, width)
    key, value = (qkv.narrow(1, width + each * key_width, key_width) for each in range(2))
    kv_cache.append(plan, cache, (query, key, value), layer.rotation, metadata)
    output, left = buffer.narrow(0, 0, qkv.size(0)), layer.window and layer.window - 1
    tensors = query, cache.select(2, 0), cache.select(2, 1)
    atoms.attend(plan, output, tensors, pages, scale, (left, 0))
    return output


class Attention:
    """Stands in for DeepSpeed's `DSDenseBlockedAttention`, which has no windows.

    It needs no atoms: one launch makes the batch's block table, and every layer reads that.
    """

    def __init__(
        self, buffer: Tensor, layers: Sequence[Layer], scale: float, page_size: int
    ) -> None:
        self._buffer, self._layers, self._scale = buffer, layers, scale
        self.kv_block_size = page_size

    def build_atoms(self, batch: Any) -> None:
        on_host = batch.inflight_seq_descriptors(on_device=False)[: batch.current_sequences]
        longest = max(new + cached for _, new, cached, _ in on_host.tolist())
        sequences, page_lists = batch.inflight_seq_descriptors(), batch.kv_ptrs()
        self._metadata = batch.batch_metadata_buffer(), sequences, batch.tokens_to_seq(), page_lists
        page_size = self.kv_block_size
        self._pages = _list_pages(sequences, page_lists, page_size, ceil_div(longest, page_size))

    def __call__(self, qkv: Tensor, cache: Tensor, batch: Any) -> Tensor:
        # The layers' caches are equal slices of one tensor, and nothing else names the layer.
        layer = self._layers[cache.storage_offset() // cache.numel()]
        return _attend(self._buffer, qkv, cache, layer, self._scale, self._metadata, self._pages)

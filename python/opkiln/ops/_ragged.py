"""Plans the launches of kernels/ragged, for batches that mix prompts with single tokens.

The callers have checked the shapes. Matrices that are written must have dense rows.
"""

from typing import Any, NamedTuple

import torch

from opkiln._core.dtypes import ceil_div
from opkiln._core.plan import Plan
from opkiln._core.row_kernels import Operand, RowKernels, operand
from opkiln._core.symbols import smaller
from opkiln._core.tensor_spec import TensorSpec

_EMBED, _APPEND, _LIST_PAGES, _LAST_ROWS = (
    RowKernels("ragged", f"ragged_{name}")
    for name in ("embed", "append", "list_pages", "last_rows")
)
_PACKET = 8  # The columns that a thread of a streamed kernel takes at a time.


class Batch(NamedTuple):
    """kernels/ragged/arguments.h has the meanings."""

    counts: TensorSpec  # int32 [2]
    sequences: TensorSpec  # int32 [sequences, 4]
    sequence_of_token: TensorSpec | None = None  # int32 [tokens]
    page_lists: TensorSpec | None = None  # int64 [sequences]

    def struct(self, plan: Plan) -> dict[str, Any]:
        tensors = {name: each and plan.dense(each) for name, each in self._asdict().items()}
        most = self.sequences.size(0)
        most = smaller(most, self.page_lists.size(0)) if self.page_lists else most
        return tensors | {"most_sequences": most}

    def count_tokens(self, matrix: TensorSpec) -> int:
        """Returns the most rows of the matrix that can be tokens."""
        assert self.sequence_of_token is not None
        return smaller(matrix.size(0), self.sequence_of_token.size(0))


class Rotation(NamedTuple):
    """RoPE on the two halves of a head's first columns."""

    frequencies: TensorSpec  # float32 [pairs]
    magnitude: float = 1.0


class Runs(NamedTuple):
    """Each run is some neighbouring tokens of one sequence, and follows the run before it.

    The tensors are vectors of int32 with one stride, but `page_lists` may be of int64 instead.
    """

    first_rows: TensorSpec
    token_counts: TensorSpec
    first_positions: TensorSpec
    page_lists: TensorSpec  # The first word of each address.


def _read(plan: Plan, matrix: TensorSpec | None) -> Operand | None:
    return matrix and operand(plan.as_rows(matrix, matrix.size(1)))


def embed(
    plan: Plan,
    batch: Batch,
    ids: TensorSpec,
    tables: tuple[TensorSpec, TensorSpec | None],
    position_offset: int,
    output: TensorSpec,
) -> None:
    """`tables` has the embeddings of the words, and any of the positions."""
    words, positions = tables
    _EMBED.launch(
        plan,
        smaller(batch.count_tokens(output), ids.size(0)),
        output.size(1),
        batch=batch.struct(plan),
        ids=plan.dense(ids),
        ids_are_wide=ids.dtype == torch.int64,
        words=_read(plan, words),
        positions=_read(plan, positions),
        output=operand(output),
        word_count=words.size(0),
        position_count=positions.size(0) if positions else 0,
        position_offset=position_offset % 2**32,
    )


def append(
    plan: Plan,
    batch: Batch,
    tokens: tuple[TensorSpec, TensorSpec, TensorSpec],
    cache: TensorSpec,
    rotation: Rotation | None,
) -> None:
    """Rotates the queries in place, and writes the rotated keys and the values to the cache.

    `tokens` has those three, as [tokens, heads * size]. The cache is a contiguous
    [pages, page size, 2, key heads, size].
    """
    query, key, value = tokens
    pages, page_size, _, key_heads, size = cache.shape
    pairs = rotation.frequencies.size(0) if rotation else 0
    heads = query.size(1) // size if rotation else 0
    jobs_in_head = ceil_div(pairs, _PACKET) + ceil_div(size - 2 * pairs, _PACKET)
    _APPEND.launch(
        plan,
        batch.count_tokens(key),
        (heads + 2 * key_heads) * jobs_in_head * _PACKET,
        batch=batch.struct(plan),
        query=rotation and operand(query),
        key=_read(plan, key),
        value=_read(plan, value),
        cache=operand(cache.view(pages * page_size * 2, key_heads * size)),
        pages=pages,
        page_size=page_size,
        heads=heads,
        key_heads=key_heads,
        size=size,
        jobs_in_head=jobs_in_head,
        frequencies=rotation and plan.dense(rotation.frequencies),
        pairs=pairs,
        magnitude=rotation.magnitude if rotation else 1.0,
    )


def list_pages(plan: Plan, runs: Runs, page_size: int, most_pages: int) -> list[TensorSpec]:
    """Returns a block table, the runs' offsets among the rows, and the keys that each run sees."""
    count, lists = runs.first_rows.size(0), runs.page_lists
    shapes = (count, most_pages), (count + 1,), (count,)
    table, offsets, lengths = (plan.new(shape, torch.int32) for shape in shapes)
    _LIST_PAGES.launch(
        plan,
        count,
        most_pages,
        **runs._asdict(),
        stride=runs.first_rows.stride(0),
        page_lists_stride=lists.stride(0) * lists.itemsize // 4,
        page_size=page_size,
        table_width=most_pages,
        table=table,
        offsets=offsets,
        lengths=lengths,
    )
    return [table, offsets, lengths]


def last_rows(plan: Plan, batch: Batch, input: TensorSpec, output: TensorSpec) -> None:
    _LAST_ROWS.launch(
        plan,
        smaller(output.size(0), batch.sequences.size(0)),
        output.size(1),
        batch=batch.struct(plan),
        input=_read(plan, input),
        output=operand(output),
        input_rows=input.size(0),
    )

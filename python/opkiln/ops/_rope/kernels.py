"""Plans RoPE on checked tensors: kernels/rope on a GPU, and torch elsewhere."""

from typing import Any

import torch
from torch import Tensor

from opkiln._core.dtypes import DTYPES, ceil_div
from opkiln._core.kernel import Kernel
from opkiln._core.plan import WIDEST_ACCESS, Plan
from opkiln._core.tensor_spec import AnyTensor, TensorSpec


def output_strides(heads: AnyTensor) -> tuple[int, ...]:
    """A token's heads lie together, as a projection writes them and as attention reads them."""
    count, tokens, size = heads.shape[1:]
    return tokens * count * size, size, count * size, 1


def _with_torch(
    heads: Tensor, cos: Tensor, sin: Tensor, output: Tensor, columns: int, *flags: bool
) -> None:
    is_interleaved, is_transposed = flags
    halves = slice(0, columns // 2), slice(columns // 2, columns)
    members = (slice(0, columns, 2), slice(1, columns, 2)) if is_interleaved else halves
    x, y = (heads[..., each].float() for each in members)
    (cos_x, cos_y), (sin_x, sin_y) = (
        [table[..., each] for each in members] if table.size(-1) == columns else [table] * 2
        for table in (cos.unsqueeze(-3).float(), sin.unsqueeze(-3).float())
    )
    x_from_y, y_from_x = (sin_y, -sin_x) if is_transposed else (-sin_x, sin_y)
    output[..., members[0]] = torch.addcmul(x * cos_x, y, x_from_y)
    output[..., members[1]] = torch.addcmul(y * cos_y, x, y_from_x)
    output[..., columns:] = heads[..., columns:]


def _heads(kernel: Kernel, input: TensorSpec, output: TensorSpec) -> dict[str, Any]:
    names = "batch_stride", "head_stride", "token_stride", "column_stride"
    strides, heads = dict(zip(names, input.strides, strict=True)), input.size(1)
    teams = ceil_div(heads, kernel.geometry["heads_in_thread"])
    return {"input": input, "output": output, "heads": heads, "teams": teams, **strides}


def _table(table: TensorSpec) -> dict[str, Any]:
    return {
        "address": table,
        "batch_stride": table.stride(0) * (table.size(0) > 1) if table.dim() == 3 else 0,
        "token_stride": table.stride(-2),
    }


def _readable(plan: Plan, table: TensorSpec, dtype: torch.dtype) -> TensorSpec:
    is_readable = table.dtype == dtype and not table.is_lazy and table.stride(-1) == 1
    return table if is_readable else plan.dense(table, dtype)


def _kernel(
    plan: Plan, heads: list[TensorSpec], tables: list[TensorSpec], pairs: int, is_interleaved: bool
) -> Kernel:
    low_bits, is_dense = (heads[0].size(3) | pairs) * heads[0].itemsize, True
    for each in (*heads, *tables):
        low_bits |= each.low_bits(*each.strides[:-1])
        is_dense &= each.stride(-1) == 1
    form = "rope" if (low_bits % WIDEST_ACCESS == 0) & is_dense else "rope_strided"
    if form == "rope" and not is_interleaved and 2 * pairs == heads[0].size(3):
        form = "rope_halves"
    of_tables = "" if tables[0].dtype == heads[0].dtype else "_table_float32"
    return plan.kernel("rope", f"{form}_{DTYPES[heads[0].dtype]}{of_tables}")


def rotate(
    plan: Plan,
    query: TensorSpec,
    key: TensorSpec | None,
    cos: TensorSpec,
    sin: TensorSpec,
    rotary_dim: int,
    is_interleaved: bool,
    is_transposed: bool,
) -> list[TensorSpec]:
    """Returns the rotated query, and the rotated key if there is one."""
    inputs = [plan.dense(each) if each.is_lazy else each for each in (query, key) if each]
    outputs = [plan.new_strided(each.shape, output_strides(each), each.dtype) for each in inputs]
    pairs = list(zip(inputs, outputs, strict=True))
    if plan.gpu is None:
        for heads, output in pairs:
            plan.call(
                _with_torch, heads, cos, sin, output, rotary_dim, is_interleaved, is_transposed
            )
        return outputs

    dtype = query.dtype if cos.dtype == sin.dtype == query.dtype else torch.float32
    tables = [_readable(plan, each, dtype) for each in (cos, sin)]
    kernel = _kernel(plan, inputs, tables, rotary_dim // 2, is_interleaved)
    batch, _, tokens, size = query.shape
    fields = [_heads(kernel, *each) for each in pairs]
    threads_in_team = ceil_div(size, kernel.geometry["columns_in_thread"])
    if threads := batch * tokens * sum(each["teams"] for each in fields) * threads_in_team:
        plan.launch(
            kernel,
            ceil_div(threads, kernel.threads),
            query=fields[0],
            key=key and fields[1],
            cosines=_table(tables[0]),
            sines=_table(tables[1]),
            threads=threads,
            threads_in_team=threads_in_team,
            tokens=tokens,
            size=size,
            pairs=rotary_dim // 2,
            is_interleaved=is_interleaved,
            is_by_column=cos.size(-1) == rotary_dim,
            is_transposed=is_transposed,
        )
    return outputs

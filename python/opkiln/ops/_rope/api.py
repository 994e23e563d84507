"""RoPE, as a function that torch can differentiate and compile."""

from typing import Any

from torch import Tensor

from opkiln._core import checks, custom_op, scalars
from opkiln._core.plan import Plan
from opkiln._core.planning import checked_once
from opkiln._core.tensor_spec import AnyTensor, TensorSpec
from opkiln.ops._rope import kernels


def _check_heads(query: AnyTensor, key: AnyTensor | None) -> None:
    checks.check("query", query)
    if query.dim() != 4:
        raise ValueError(f"query must be [batch, heads, tokens, size], not {tuple(query.shape)}.")
    if key is not None:
        checks.check("key", key, [query.dtype])
        shape = query.size(0), key.size(1) if key.dim() == 4 else 1, *query.shape[2:]
        checks.check_shape("key", key, shape, "like query but for its heads")


@checked_once
def check(
    query: AnyTensor, key: AnyTensor | None, cos: AnyTensor, sin: AnyTensor, rotary_dim: int | None
) -> int:
    """Returns the number of columns that rotate."""
    _check_heads(query, key)
    batch, _, tokens, size = query.shape
    columns = size if rotary_dim is None else scalars.integer("rotary_dim", rotary_dim)
    if columns % 2 or not 0 < columns <= size:
        raise ValueError(
            f"rotary_dim must be even, positive and at most the head size of {size}, not {columns}."
        )
    checks.check("cos", cos)
    checks.check("sin", sin)
    checks.check_shape("sin", sin, cos.shape, "like cos")
    has_rows = cos.dim() == 2 or (cos.dim() == 3 and checks.broadcasts(cos.shape[:1], (batch,)))
    if not has_rows or cos.size(-2) != tokens:
        raise ValueError(
            f"cos must be [{tokens}, columns] or [{batch}, {tokens}, columns] for a query of "
            f"[batch, heads, tokens, size] = {tuple(query.shape)}, not {tuple(cos.shape)}."
        )
    if cos.size(-1) != columns and 2 * cos.size(-1) != columns:
        raise ValueError(
            f"cos must have {columns} or {columns // 2} columns, not {cos.size(-1)}. To rotate "
            "only a part of each head, pass rotary_dim."
        )
    return columns


def _forward(
    plan: Plan,
    query: TensorSpec,
    key: TensorSpec | None,
    cos: TensorSpec,
    sin: TensorSpec,
    rotary_dim: int,
    *flags: bool,
) -> tuple[TensorSpec | None, ...]:
    check(query, key, cos, sin, rotary_dim)  # A saved table may have changed its shape since.
    outputs = kernels.rotate(plan, query, key, cos, sin, rotary_dim, *flags)
    return outputs[0], outputs[1] if key else plan.absent(query.dtype)


def _fake(query: Tensor, key: Tensor | None, *_: object) -> tuple[Tensor, Tensor]:
    def like(heads: Tensor) -> Tensor:
        return heads.new_empty_strided(heads.shape, kernels.output_strides(heads))

    return like(query), query.new_empty(0) if key is None else like(key)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    ctx.save_for_backward(*inputs[2:4])
    ctx.options = inputs[4:]
    if inputs[1] is None:
        ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, query_grad: Any, key_grad: Any) -> tuple[Tensor | None, ...]:
    if ctx.needs_input_grad[2] or ctx.needs_input_grad[3]:
        raise NotImplementedError("rope has no gradients for cos and sin; detach them.")
    rotary_dim, is_interleaved, is_transposed = ctx.options
    others = *ctx.saved_tensors, rotary_dim, is_interleaved, not is_transposed
    if query_grad is not None:
        query_grad, rotated = ROPE(query_grad, key_grad, *others)
        key_grad = None if key_grad is None else rotated
    elif key_grad is not None:
        key_grad = ROPE(key_grad, None, *others)[0]
    return query_grad, key_grad, None, None, None, None, None


ROPE = custom_op.define(
    "rope(Tensor query, Tensor? key, Tensor cos, Tensor sin, int rotary_dim, bool is_interleaved, "
    "bool is_transposed) -> (Tensor, Tensor)",
    _forward,
    _fake,
    _backward,
    _setup_context,
)


@custom_op.planned_whole
def _rotate(
    query: Tensor,
    key: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    rotary_dim: int | None,
    interleaved: bool,
) -> Any:
    columns = check(query, key, cos, sin, rotary_dim)
    return ROPE(query, key, cos, sin, columns, bool(interleaved), False)


def rope(
    query: Tensor,
    key: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    rotary_dim: int | None = None,
) -> tuple[Tensor, Any]:
    """Applies RoPE (rotary position embedding) to the queries and the keys, in one launch.

        (x, y) -> (x * cos - y * sin, y * cos + x * sin)

    Each pair `(x, y)` of a head's columns rotates by an angle of its token's. With the default
    options, this is transformers' `apply_rotary_pos_emb`, rounded once.

    Args:
        query: `[batch, heads, tokens, size]` in float32, float16 or bfloat16.
        key: `[batch, key heads, tokens, size]` in the dtype of `query`, or None.
        cos: A float tensor `[tokens, columns]` or `[batch or 1, tokens, columns]`, in any of those
            dtypes. It has a column for each rotated column, as in transformers, or one for each
            pair, as in flash-attn. It gets no gradient.
        sin: The sines, in the shape of `cos`.
        interleaved: Whether a pair is two neighbouring columns, as in GPT-J, and not one from each
            half of the rotated columns, as in Llama.
        rotary_dim: How many of each head's first columns rotate, which is even. The others are
            copied. None stands for all.

    Returns:
        `(query, key)`, with their shapes and dtype, or `(query, None)`. In memory each is a
        contiguous `[batch, tokens, heads, size]`, which is what attention reads fastest.

    Raises:
        TypeError: A tensor argument is not a float32, float16 or bfloat16 tensor, `key` has another
            dtype than `query`, or `rotary_dim` is not an integer.
        ValueError: A shape, a device or `rotary_dim` is not as described.
        NotImplementedError: In the backward pass, `cos` or `sin` needs a gradient.
    """
    rotated = _rotate(query, key, cos, sin, rotary_dim, interleaved)
    return rotated[0], None if key is None else rotated[1]

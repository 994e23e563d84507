"""An embedding whose weight is also the head's.

Autograd would make a second gradient of the whole table, nearly all zeros, and add the two. If the
head takes the weight from here, the tokens' few rows are added to the head's gradient in place.
"""

from typing import Any

import torch
from torch import Tensor, nn

from opkiln.transformers._patch import families
from opkiln.transformers._patch.serving import can_bypass, can_serve, is_recorded_eagerly


class _Tied(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, tokens: Tensor, padding: int) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(tokens)
        ctx.set_materialize_grads(False)
        ctx.rows, ctx.padding = len(weight), padding
        return torch.embedding(weight, tokens), weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, of_head: Tensor | None) -> tuple[Any, ...]:
        sum_rows, (tokens,) = torch.ops.aten.embedding_dense_backward, ctx.saved_tensors
        if grad is None:
            return of_head, None, None
        if of_head is None:
            return sum_rows(grad, tokens, ctx.rows, ctx.padding, False), None, None
        # All of a token's gradients go to the first of its places in the sorted list. So they are
        # summed in float32, and the atomic additions below cannot depend on their order.
        in_order = tokens.flatten().sort().values
        places = torch.searchsorted(in_order, tokens.contiguous())
        rows = sum_rows(
            grad,
            places.masked_fill_(tokens == ctx.padding, len(in_order)),
            len(in_order) + 1,
            len(in_order),
            False,
        )
        return of_head.index_add_(0, in_order, rows[:-1]), None, None


def suits(model: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the backbone would do nothing with the tokens but embed them."""
    backbone, head = model.model, model.lm_head
    if families.role_of(type(backbone)) != "backbone" or type(head) is not nn.Linear:
        return False
    table = backbone.embed_tokens
    if type(table) is not nn.Embedding or not all(map(can_bypass, (backbone, table, head))):
        return False
    is_plain = table.max_norm is None and not (table.sparse or table.scale_grad_by_freq)
    has_tokens = kwargs.get("input_ids") is not None and kwargs.get("inputs_embeds") is None
    is_tied = table.weight is head.weight and is_recorded_eagerly(table.weight)
    return is_plain and has_tokens and is_tied and can_serve(table.weight)


def embed(table: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the embeddings, and the weight for the head."""
    function: Any = _Tied
    padding = -1 if table.padding_idx is None else table.padding_idx
    results: tuple[Tensor, Tensor] = function.apply(table.weight, tokens, padding)
    return results

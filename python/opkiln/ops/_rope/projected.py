"""RoPE straight from the projections, `[batch, tokens, heads * size]`, to attention's layout.

Where the host sets the pace, the four views on the way would cost more than the kernel, and as much
again in the backward pass. Inside a plan they cost nothing.
"""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from opkiln._core import planning, routing
from opkiln._core.autograd_node import Node
from opkiln._core.plan import Caller, Plan
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops._rope import api, kernels


def _heads(flat: Any, size: int) -> Any:
    return flat.unflatten(2, (flat.size(2) // size, size)).transpose(1, 2)


def _with_views(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, size: int) -> Any:
    return api.rope(_heads(query, size), _heads(key, size), cos, sin, rotary_dim=cos.size(-1))


def _gradients(plan: Plan, tables: Any, options: None, needs: object, *grads: TensorSpec) -> Any:
    if not all(grads):
        raise TypeError("The call is left to the op.")
    cos, sin = tables
    rotated = kernels.rotate(plan, grads[0], grads[1], cos, sin, cos.size(-1), False, True)
    shapes = [(each.size(0), each.size(2), each.size(1) * each.size(3)) for each in rotated]
    return tuple(it.transpose(1, 2).view(*shape) for it, shape in zip(rotated, shapes, strict=True))


def _traced_gradients(tables: Any, options: None, needs: object, *grads: Tensor | None) -> Any:
    others = *tables, tables[0].size(-1), False, True
    rotated = [None if it is None else api.ROPE(it, None, *others)[0] for it in grads]
    return tuple(None if it is None else it.transpose(1, 2).flatten(2) for it in rotated)


_NODE = Node("rope", _gradients, _traced_gradients)


def _forward(plan: Plan, query: Any, key: Any, cos: Any, sin: Any, size: int) -> Any:
    heads = _heads(query, size), _heads(key, size)
    columns = api.check(*heads, cos, sin, cos.size(-1))
    rotated = kernels.rotate(plan, *heads, cos, sin, columns, False, False)
    if plan.needs_node:
        _NODE.record(plan, (query, key), rotated, (cos, sin))
    return tuple(rotated)


_route = routing.router(
    planning.planned(_forward, Caller.EAGER, _with_views),
    planning.planned(_forward, Caller.AUTOGRAD, _with_views),
    _with_views,
)


def rope_of_projections(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, size: int) -> Any:
    """The tables have a column for each rotated one, and need no gradients."""
    return (_with_views if is_dynamo_compiling() else _route)(query, key, cos, sin, size)

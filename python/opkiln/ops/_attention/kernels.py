"""Plans Evoformer and block-sparse attention: by kernels/attention on a GPU, or else by torch."""

import torch

from opkiln._core.plan import Plan
from opkiln._core.tensor_spec import TensorSpec
from opkiln.ops._attention import fallback, passes
from opkiln.ops._attention.args import AttentionArgs
from opkiln.ops._attention.passes import Grads
from opkiln.ops._attention.problem import Problem


def zero(plan: Plan, *tensors: TensorSpec | None) -> None:
    for tensor in filter(None, tensors):
        plan.call(torch.Tensor.zero_, tensor)


def _problem(args: AttentionArgs) -> Problem:
    return Problem(
        *args[:3],
        args.scale,
        key_bias=args.mask_bias and args.mask_bias.select(3, 0),
        pair_bias=args.pair_bias,
        rounds_pair_bias=True,
        layout=args.layout,
        block_size=args.block_size,
    )


def forward(
    plan: Plan, args: AttentionArgs, output: TensorSpec, statistics: TensorSpec | None
) -> None:
    """Writes `output`, and the softmax `statistics` for a backward pass. Both are contiguous."""
    if args.is_empty:
        zero(plan, output, statistics)
    elif plan.gpu is None:
        plan.call(fallback.forward, args, output, statistics)
    else:
        passes.forward(plan, _problem(args), output, statistics)


def backward(
    plan: Plan,
    args: AttentionArgs,
    output: TensorSpec,
    statistics: TensorSpec,
    output_grad: TensorSpec,
    grads: Grads,
) -> None:
    """Writes `grads`. A bias's has as many elements as `mask_shape` or `pair_shape`."""
    grads = grads._replace(pair_bias=grads.pair_bias and grads.pair_bias.view(*args.pair_shape))
    if args.is_empty:
        zero(plan, *grads)
    elif plan.gpu is None:
        plan.call(fallback.backward, args, output_grad, *grads)
    else:
        passes.backward(plan, _problem(args), output, statistics, output_grad, grads)

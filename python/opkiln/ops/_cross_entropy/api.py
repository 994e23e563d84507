"""Cross-entropy, as functions that torch can differentiate and compile."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import _reduction, functional

from opkiln._core import checks, custom_op, routing, scalars
from opkiln._core.dtypes import DTYPES
from opkiln.ops._cross_entropy import chunks, linear_op, objective, op, whole
from opkiln.ops._cross_entropy.objective import Objective


def _loss_dtype(input: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    if dtype is not None:
        checks.check_dtype(dtype)
        return dtype
    return input.dtype if custom_op.autocast_dtype(input) is None else torch.float32


def _by_row(target: Tensor, classes: int) -> Tensor:
    return target.reshape(-1, classes) if target.is_floating_point() else target.flatten().long()


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    softcap: float | None = None,
    z_loss: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Scores logits against their targets, like `torch.nn.functional.cross_entropy`.

        x = softcap * tanh(input / softcap)
        loss = -sum(weight * q * log_softmax(x)) + z_loss * logsumexp(x)^2

    `q` is the target's distribution after smoothing. The logits are read in their own dtype and are
    never written, and no float32 copy of them is made.

    On a GPU, a class index that is out of range makes its loss and its row's gradient NaN, since
    raising an error would mean waiting for the GPU.

    Args:
        input: The logits, `[classes]`, `[batch, classes]` or `[batch, classes, ...]`, in float32,
            float16 or bfloat16.
        target: Class indices, in the shape of `input` without its classes, or else float
            probabilities in the shape of `input`. It gets no gradient.
        weight: A float tensor `[classes]`, or None for ones. It gets no gradient.
        size_average: torch's deprecated way to choose `reduction`.
        ignore_index: A target with this index has a loss and a gradient of zero.
        reduce: torch's other deprecated way to choose `reduction`.
        reduction: `"none"`, `"sum"` or `"mean"`. The mean divides by the targets that are not
            ignored, or for class indices with `weight`, by the sum of their weights.
        label_smoothing: The share of the target, from 0 to 1, that is spread over all classes.
        softcap: Limits the logits to this magnitude, as Gemma 2 does. None or 0 leaves them alone.
        z_loss: The factor of the term that keeps the logits' log-sum-exp near zero, as in PaLM.
        dtype: The loss's dtype. None stands for that of `input`, or under autocast for float32.

    Returns:
        A scalar, or with `reduction="none"` a tensor in the shape of `input` without its classes.

    Raises:
        TypeError: A tensor has another dtype than described, or an option is not a number.
        ValueError: A shape or a device is not as described, an option is out of its range, or there
            are 2^31 classes or more.
        IndexError: On the CPU, a class index is out of range.
        NotImplementedError: In the backward pass, `target` or `weight` needs a gradient.
    """
    if size_average is not None or reduce is not None:
        reduction = _reduction.legacy_get_string(size_average, reduce)
    checks.check("input", input)
    if input.dim() == 0:
        raise ValueError("input must have a dimension of classes, and is a scalar.")
    axis = min(input.dim() - 1, 1)
    classes, shape = input.size(axis), (*input.shape[:axis], *input.shape[axis + 1 :])
    objective.check_tensors(target, weight, shape, input.shape, classes)
    checks.check_choice("reduction", reduction, objective.REDUCTIONS)
    options = objective.checked_options(ignore_index, label_smoothing, softcap, z_loss)
    dtype = _loss_dtype(input, dtype)
    if input.dim() != 2:
        input = input.movedim(axis, -1).reshape(-1, classes)
        target = target.movedim(axis, -1) if target.is_floating_point() else target
    loss: Tensor = op.FORWARD(input, _by_row(target, classes), weight, *options, reduction)[0]
    return (loss.view(shape) if reduction == "none" else loss).to(dtype)


def _check_layer(input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    checks.check("input", input)
    dtypes = [input.dtype] if custom_op.autocast_dtype(input) is None else DTYPES
    checks.check("linear_weight", weight, dtypes)
    if weight.dim() != 2 or weight.shape[1:] != input.shape[-1:]:
        raise ValueError(
            f"linear_weight must be [classes, features] for an input of [..., features] = "
            f"{tuple(input.shape)}, not {tuple(weight.shape)}."
        )
    if bias is not None:
        checks.check("linear_bias", bias, dtypes)
        checks.check_shape("linear_bias", bias, weight.shape[:1], "with a value for each class")


def _chunk_size_in(options: object) -> int:
    if (size := getattr(options, "batch_chunk_size", None)) is None:
        return 0
    if (size := scalars.integer("batch_chunk_size", size)) < 1:
        raise ValueError(f"batch_chunk_size must be positive, not {size}.")
    return size


def _host_can_read(target: Tensor) -> bool:
    if is_dynamo_compiling() or type(target) not in routing.PLAIN_TYPES:
        return False
    return target.is_cpu and not custom_op.is_on_gpu(target)


def _sent(indices: Tensor, beside: Tensor) -> Tensor:
    sent: Tensor = beside.new_empty(indices.shape, dtype=indices.dtype)
    sent.copy_(indices, non_blocking=True)
    return sent


def _is_eager(*tensors: Tensor | None) -> bool:
    """Whether autograd alone needs to see a call on these tensors."""
    if is_dynamo_compiling():
        return False
    with torch.no_grad():
        return routing.is_unobserved(*tensors)


def _layer_loss(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scored: Objective,
    reduction: str,
    chunk_size: int,
) -> Tensor:
    wanted = [
        torch.is_grad_enabled() and each is not None and each.requires_grad
        for each in (input, weight, bias)
    ]
    is_whole = wanted[1] and input.size(0) <= chunk_size and whole.suits(input, scored, reduction)
    if is_whole and _is_eager(input, weight, bias, scored.target):
        bias = None if bias is None else bias.to(input.dtype)
        return whole.loss(input, weight.to(input.dtype), bias, scored, reduction)
    if wanted[1] and not chunk_size and chunks.is_one_chunk(input.size(0), input.size(1), True):
        # So few logits take less memory than the weight's gradient would in float32.
        results = op.FORWARD(functional.linear(input, weight, bias), *scored, reduction)
    else:
        early = [each and reduction != "none" for each in wanted]
        results = linear_op.FORWARD(
            input, weight, bias, *scored, reduction, None, early, chunk_size
        )
    loss: Tensor = results[0]
    return loss


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Applies a linear layer and scores its logits, holding only a chunk of them at a time.

        loss = cross_entropy(linear(input, linear_weight, linear_bias), target)

    The arguments are those of `torch.nn.functional.linear_cross_entropy`. The products are torch's,
    in the autocast dtype if autocast is on. A chunk has about as many tokens as `input` has
    features, and the gradients that are summed over the chunks are kept in float32.

    If gradients are needed and the loss is a scalar, this call usually computes them, and the
    backward pass only scales them. So call it under `torch.no_grad()` when none will follow.

    Args:
        input: `[..., features]` in float32, float16 or bfloat16.
        linear_weight: `[classes, features]`. Outside autocast, it has the dtype of `input`.
        target: Class indices `[...]`, or float probabilities `[..., classes]`. Indices may be on
            the CPU beside an `input` on a GPU. If they are on the CPU, ignored tokens cost no
            product, and an index that is out of range raises an error.
        linear_bias: `[classes]` in the dtype of `linear_weight`, or None.
        weight: As in `cross_entropy`.
        reduction: As in `cross_entropy`. With `"none"`, the backward pass recomputes the logits.
        ignore_index: As in `cross_entropy`. None stands for -100.
        label_smoothing: As in `cross_entropy`.
        options: torch's `LinearCrossEntropyOptions`, or any object with its `batch_chunk_size`,
            which is all that is read. Unless None, that sets the tokens in a chunk. It is rounded
            up to a multiple of 128, and so that there are at most 64 chunks.
        softcap: As in `cross_entropy`.
        z_loss: As in `cross_entropy`.
        dtype: As in `cross_entropy`.

    Returns:
        A scalar, or with `reduction="none"` a tensor `[...]`.

    Raises:
        TypeError: As in `cross_entropy`.
        ValueError: As in `cross_entropy`.
        IndexError: `target` is on the CPU, and has an index that is out of range.
        NotImplementedError: As in `cross_entropy`.
    """
    _check_layer(input, linear_weight, linear_bias)
    shape, (classes, features) = input.shape[:-1], linear_weight.shape
    objective.check_tensors(target, weight, shape, (*shape, classes), classes)
    checks.check_choice("reduction", reduction, objective.REDUCTIONS)
    ignore_index = -100 if ignore_index is None else ignore_index
    numbers = objective.checked_options(ignore_index, label_smoothing, softcap, z_loss)
    chunk_size = _chunk_size_in(options)
    dtype, target = _loss_dtype(input, dtype), _by_row(target, classes)
    input, kept = input.reshape(target.size(0), features), None
    tokens = input.size(0)

    if not target.is_floating_point():
        if _host_can_read(target):
            objective.check_range(target, numbers[0], classes)
            if len(indices := (target != numbers[0]).nonzero().flatten()) < tokens:
                kept = _sent(indices, input)
                input = input.index_select(0, kept)
            target = _sent(target[indices], input)
        elif target.is_cpu and not input.is_cpu:
            target = target.to(input.device)

    input, scored = custom_op.narrowed_by_autocast(input), Objective(target, weight, *numbers)
    loss = _layer_loss(input, linear_weight, linear_bias, scored, reduction, chunk_size)
    if reduction == "none":
        loss = loss if kept is None else loss.new_zeros(tokens).index_copy(0, kept, loss)
        loss = loss.view(shape)
    return loss.to(dtype)

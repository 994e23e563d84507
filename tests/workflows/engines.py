"""Trains the model through `deepspeed.initialize`, and reads its weights back."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import deepspeed
import torch

from tests.workflows import problem, references

_PRECISIONS = {
    torch.float32: {},
    torch.bfloat16: {"bf16": {"enabled": True}},
    torch.float16: {"fp16": {"enabled": True, "initial_scale_power": 6}},
}


def config(
    stage: int,
    *,
    offload: bool = False,
    dtype: torch.dtype = torch.float32,
    clip: float = 0,
    rule: str | None = None,
) -> dict[str, Any]:
    """`rule` adds the block from which DeepSpeed makes an optimizer of its own."""
    # The default buckets take gigabytes.
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": 4096}
    if stage == 3:  # By default, ZeRO-3 never releases parameters as small as these.
        zero["stage3_param_persistence_threshold"] = 0
    if offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
    result = {
        "train_micro_batch_size_per_gpu": problem.ROWS,
        "gradient_clipping": clip,
        "zero_optimization": zero,
        **_PRECISIONS[dtype],
    }
    if rule == "Adam":  # DeepSpeed reads even this name as AdamW, unless told otherwise.
        params = references.OPTIONS[rule] | {"adam_w_mode": False}
        result["optimizer"] = {"type": rule, "params": params}
    elif rule:
        result["optimizer"] = {"type": rule, "params": dict(references.OPTIONS[rule])}
    return result


def start(config: dict[str, Any], model: problem.Model | None = None, optimizer: Any = None) -> Any:
    model = model or problem.Model()
    groups = None if optimizer else problem.groups(model)
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=groups, optimizer=optimizer, config=config
    )
    return engine


def train(engine: Any, data: Iterable[torch.Tensor]) -> None:
    for batch in data:
        engine.backward(engine(batch.to(engine.device)))
        engine.step()


def _master(engine: Any, param: torch.Tensor) -> torch.Tensor:
    if engine.zero_optimization():
        return deepspeed.utils.safe_get_full_fp32_param(param)
    if param.dtype == torch.float32:
        return param.detach()
    copies = zip(engine.optimizer.fp16_groups, engine.optimizer.fp32_groups, strict=True)
    pairs = [pair for groups in copies for pair in zip(*groups, strict=True)]
    return next(master.detach() for working, master in pairs if working is param)


def weights(engine: Any) -> problem.Weights:
    """Returns the optimizer's fp32 weights, having checked that the model computes with them."""
    params = dict(engine.module.named_parameters())
    masters = {name: _master(engine, param).cpu().clone() for name, param in params.items()}
    with deepspeed.zero.GatheredParameters(list(params.values())):
        working = problem.weights(engine.module)
    problem.assert_identical(working, {name: masters[name].to(working[name]) for name in params})
    return masters


def train_with_and_without_a_stop(
    start_engine: Callable[[], Any], directory: Path
) -> tuple[problem.Weights, problem.Weights]:
    """Returns the weights of a whole run, and of a new engine that took it over halfway."""
    batches = problem.batches()
    unbroken = start_engine()
    train(unbroken, batches[:3])
    unbroken.save_checkpoint(directory)
    train(unbroken, batches[3:])
    resumed = start_engine()
    resumed.load_checkpoint(directory)
    train(resumed, batches[3:])
    return weights(unbroken), weights(resumed)

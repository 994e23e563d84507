"""Lets users pass an `opkiln.optim` optimizer to `deepspeed.initialize`.

A configuration under which DeepSpeed would change the optimizer's update rule is refused.
"""

import functools
import sys
from types import ModuleType
from typing import Any

# These are the engine's names for the optimizer wrappers that flatten the parameters and give each
# rank a shard.
_FLATTENING_WRAPPERS = ("zero_optimization", "bf16")


def _is_ours(optimizer: object) -> bool:
    module = sys.modules.get("opkiln.optim._optimizer")
    return module is not None and isinstance(optimizer, module.FusedOptimizer)


def _admit(engine: Any, optimizer: Any) -> None:
    """Registers the optimizer as one that ZeRO supports, unless DeepSpeed would bypass it."""
    from deepspeed.runtime.zero.utils import ZERO_SUPPORTED_OPTIMIZERS

    zero = engine._config.zero_config
    modes = {
        "super_offload": getattr(zero.offload_optimizer, "super_offload", False),
        "zenflow": getattr(zero, "zenflow", None) is not None,
        "reflow": getattr(zero, "reflow", None) is not None,
    }
    if chosen := [mode for mode, is_on in modes.items() if is_on]:
        raise ValueError(
            f"{chosen[0]} steps with DeepSpeed's own optimizer, and would drop this one's rule and "
            "options. Name the optimizer in DeepSpeed's config instead."
        )
    is_swapped = getattr(zero.offload_optimizer, "device", None) == "nvme"
    if is_swapped and not optimizer._has_state_like_parameters:
        raise ValueError(
            f"DeepSpeed cannot swap the state of {type(optimizer).__name__} to NVMe, as it is not "
            "shaped like the parameters. Offload it to the CPU, or use AdamW."
        )
    if type(optimizer) not in ZERO_SUPPORTED_OPTIMIZERS:
        ZERO_SUPPORTED_OPTIMIZERS.append(type(optimizer))
    engine._config.zero_force_ds_cpu_optimizer = False  # That check guards against a slow CPU step.


def _refuse_swapped(optimizer: Any) -> None:
    """Raises if one of our optimizers has been swapped for a DeepSpeed CPU optimizer.

    The swap shows in the parameter groups, which keep options that only opkiln has.
    """
    if type(optimizer).__name__.startswith("DeepSpeedCPU") and any(
        {"state_dtype", "stochastic_rounding"} <= group.keys() for group in optimizer.param_groups
    ):
        raise ValueError(
            f"opkiln's optimizer has been replaced with {type(optimizer).__name__}, whose rule may "
            'differ. To keep it, put "zero_force_ds_cpu_optimizer": false in DeepSpeed\'s config.'
        )


def _refuse_partial_norms(engine: Any, optimizer: Any, wrapper: str | None) -> None:
    """Raises if Lamb's trust ratio or `max_grad_norm` would be computed from only a shard."""
    splits_tensors = wrapper in _FLATTENING_WRAPPERS or engine.mp_world_size > 1
    splits_model = splits_tensors or engine.pipeline_parallelism or engine.has_moe_layers
    groups = optimizer.param_groups
    if splits_tensors and any(optimizer._rule(group).measuring_kernel for group in groups):
        raise ValueError(
            f"{type(optimizer).__name__} needs the norms of whole parameters, and DeepSpeed would "
            "give it pieces. Use it without ZeRO, tensor parallelism and fp32 accumulation of bf16 "
            "gradients, or with FSDP2."
        )
    if splits_model and any(group["max_grad_norm"] for group in groups):
        raise ValueError(
            "max_grad_norm would see only this rank's share of the gradients. Set "
            "gradient_clipping in DeepSpeed's config instead."
        )


def patch_engine(module: Any) -> None:
    engine_class = module.DeepSpeedEngine
    configure, choose_wrapper = (
        engine_class._configure_optimizer,
        engine_class._do_optimizer_sanity_check,
    )

    @functools.wraps(configure)
    def admitting(engine: Any, client: Any, *args: Any, **kwargs: Any) -> Any:
        def admitted(optimizer: Any) -> Any:
            if _is_ours(optimizer):
                _admit(engine, optimizer)
            else:
                _refuse_swapped(optimizer)
            return optimizer

        if callable(client) and not hasattr(client, "param_groups"):
            return configure(engine, lambda params: admitted(client(params)), *args, **kwargs)
        return configure(engine, admitted(client), *args, **kwargs)

    @functools.wraps(choose_wrapper)
    def checking(engine: Any, optimizer: Any) -> Any:
        wrapper = choose_wrapper(engine, optimizer)
        if _is_ours(optimizer):
            _refuse_partial_norms(engine, optimizer, wrapper)
        return wrapper

    engine_class._configure_optimizer = admitting
    engine_class._do_optimizer_sanity_check = checking


def patch_accelerate(module: ModuleType) -> None:
    """Stops Accelerate from swapping our optimizers for DeepSpeedCPUAdam under CPU offload."""
    name = "map_pytorch_optim_to_deepspeed"
    swap = vars(module).get(name)
    if swap is None:  # Older releases swap inline, and `_refuse_swapped` catches that.
        return

    @functools.wraps(swap)
    def keeping_ours(optimizer: Any) -> Any:
        return optimizer if _is_ours(optimizer) else swap(optimizer)

    for holder in (module, *map(sys.modules.get, ("accelerate.utils", "accelerate.accelerator"))):
        if holder is not None and vars(holder).get(name) is swap:
            setattr(holder, name, keeping_ours)

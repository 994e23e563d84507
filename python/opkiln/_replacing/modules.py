"""What opkiln can tell about a module from outside it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

# The kernel for each class of activation. DeepSpeed would use the tanh approximation of GELU even
# for BERT, which has the exact form.
ACTIVATIONS = {
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu",
    **{
        f"transformers.activations.{name}": "gelu_tanh"
        for name in ("NewGELUActivation", "FastGELUActivation", "GELUTanh", "PytorchGELUTanh")
    },
}

# These hooks only record outputs, or gather ZeRO-3's weights.
RECORDING_HOOKS = "transformers.utils.output_capturing"
ZERO_HOOKS = "deepspeed.runtime.zero.", "deepspeed.utils.nvtx"


def class_of(thing: object) -> str:
    """Returns the full name of the exact class, since a subclass may compute anything."""
    return f"{type(thing).__module__}.{type(thing).__qualname__}"


def owner_of(hook: object) -> str:
    return getattr(hook, "__module__", None) or ""


def has_other_hook(known_owners: tuple[str, ...], *hooks: Mapping[int, Any]) -> bool:
    owners = (owner_of(hook) for each in hooks for hook in each.values())
    return any(not owner.startswith(known_owners) for owner in owners)


def shape_of(weight: Tensor) -> tuple[int, ...]:
    """Returns the whole shape, even while ZeRO-3 has the weight partitioned."""
    return tuple(getattr(weight, "ds_shape", weight.shape))

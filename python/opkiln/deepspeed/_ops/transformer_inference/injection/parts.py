"""Checks that a layer has just the parts in its layout, each of a type that opkiln knows."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor, nn

from opkiln._replacing.modules import RECORDING_HOOKS, ZERO_HOOKS, class_of, has_other_hook
from opkiln.deepspeed._ops.transformer_inference.injection import layouts

CONV1D = "transformers.pytorch_utils.Conv1D"  # A linear layer whose weight is [inputs, outputs].
RMS_NORMS = {
    "transformers.models.llama.modeling_llama.LlamaRMSNorm",
    "torch.nn.modules.normalization.RMSNorm",
    "opkiln.nn.RMSNorm",
}
_NORMS = RMS_NORMS | {"torch.nn.modules.normalization.LayerNorm", "opkiln.nn.LayerNorm"}
_LINEARS = {"torch.nn.modules.linear.Linear", CONV1D}
_INERT = {"torch.nn.modules.dropout.Dropout", "torch.nn.modules.linear.Identity"}

# The option of transformers that adds each of these parts.
_OPTIONS = {
    "crossattention": "add_cross_attention",
    "distance_embedding": "position_embedding_type",
}
# Injection has its own ways to record outputs and to gather ZeRO-3's weights.
_has_users_hook = functools.partial(has_other_hook, (RECORDING_HOOKS, *ZERO_HOOKS))

_WITHOUT_INJECTION = "pass replace_with_kernel_inject=False"


class RefusalError(NotImplementedError):
    """An injected layer would not do what the original does."""

    def __init__(self, reason: str, remedy: str | None = None) -> None:
        remedies = f"{remedy}, or {_WITHOUT_INJECTION}" if remedy else _WITHOUT_INJECTION
        super().__init__(f"{reason}; {remedies}.")
        self.reason = reason


def part_at(layer: nn.Module, path: str) -> Any:
    return operator.attrgetter(path)(layer)


def _check_attachments(name: str, part: nn.Module, keeps_hooks: bool) -> None:
    """Refuses what is attached to a module, and would be lost with it."""
    lost = {"a backward hook": _has_users_hook(part._backward_hooks, part._backward_pre_hooks)}
    if not keeps_hooks:
        lost["a forward hook"] = _has_users_hook(part._forward_hooks, part._forward_pre_hooks)
        lost["a forward of its own"] = "forward" in vars(part)
    if attachment := next(filter(lost.get, lost), None):
        raise RefusalError(
            f"{name} has {attachment}, which an injected layer would not run", "remove it"
        )


def _check_weights(name: str, part: nn.Module, allowed: tuple[str, ...]) -> None:
    for key, _ in part.named_parameters(recurse=False):
        if key not in allowed:
            raise RefusalError(f"An injected layer would ignore the parameter {name}.{key}")
    for key in allowed:
        weight: Any = getattr(part, key, None)
        is_plain = type(weight) in (nn.Parameter, Tensor) and weight.is_floating_point()
        if weight is not None and not (is_plain and weight.layout == torch.strided):
            raise RefusalError(
                f"An injected layer cannot compute with {name}.{key}, which is a "
                f"{type(weight).__name__} of {weight.dtype} in {weight.layout} layout"
            )


def _unknown(name: str, part: nn.Module) -> RefusalError:
    if options := [_OPTIONS[step] for step in name.split(".") if step in _OPTIONS]:
        return RefusalError(f"An injected layer would ignore this model's {options[0]}, at {name}")
    kind = class_of(part)
    if kind.startswith("peft."):
        return RefusalError(
            f"An injected layer would ignore the adapter at {name}",
            "merge it first with merge_and_unload()",
        )
    return RefusalError(f"Kernel injection does not know the {kind} at {name}")


def check(name: str, layer: nn.Module, layout: layouts.Layout) -> None:
    """Raises a RefusalError that names the first part which an injected layer could not follow."""
    linears = layout.qkv, layout.attention_output, layout.mlp_input, layout.mlp_output
    weighted = dict.fromkeys(" ".join(linears).split(), _LINEARS)
    weighted |= dict.fromkeys(layout.norms.split(), _NORMS)
    holders = {f"{type(layer).__module__}.{each}" for each in layout.holders.split()}
    found = dict(layer.named_modules(remove_duplicate=False))
    for path, part in found.items():
        where = f"{name}.{path}".rstrip(".")
        if f"{path}.".startswith(f"{layout.activation}."):  # Whatever it is, it will be called.
            if any(True for _ in (*part.parameters(), *part.buffers())):
                raise RefusalError(
                    f"An injected layer would ignore this model's activation weights, at {where}"
                )
        elif path and class_of(part) not in weighted.get(path, holders | _INERT):
            raise _unknown(where, part)
        _check_attachments(where, part, keeps_hooks=part is layer)
        _check_weights(where, part, ("weight", "bias") if path in weighted else ())
    if path := min(weighted.keys() - found.keys(), default=""):
        raise RefusalError(f"Kernel injection expects a module at {name}.{path}, and there is none")


def check_additions(name: str, layer: nn.Module) -> None:
    """For a layer that only DeepSpeed knows, refuses what users are known to add to one."""
    for where, part in layer.named_modules(prefix=name):
        if class_of(part).startswith("peft."):
            raise _unknown(where, part)
        _check_attachments(where, part, keeps_hooks=False)

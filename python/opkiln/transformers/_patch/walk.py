"""Goes through a model, and replaces each known module that passes its comparison."""

import re
import sys
from types import MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from opkiln._core import custom_op
from opkiln._replacing.comparison import MismatchError, Probe
from opkiln.sdpa import _choice
from opkiln.transformers._patch import backbone, choice, classes, families, hub, loss
from opkiln.transformers._patch.serving import is_patched
from opkiln.transformers._patch.trial import Trial
from opkiln.transformers._report import Report

# The report mentions an unknown module only if it is of a kind that `patch` would replace.
_NOTABLE = re.compile(r"(Norm|MLP|Attention|Layer|Block)$")


def _has_head(module: nn.Module) -> bool:
    return "lm_head" in module._modules


def _replacement(module: nn.Module) -> ModuleType | None:
    """Any model of transformers around a known backbone is tried for its loss."""
    if _has_head(module) and type(module).__module__.startswith("transformers.models."):
        is_known = any(families.role_of(type(each)) == "backbone" for each in module.modules())
        return loss if is_known else None
    return classes.replacement_for(type(module))


def _replace(probe: Probe, module: Any, replacement: ModuleType) -> None:
    """Raises a MismatchError that gives the reason if the module must stay as it is."""
    original: Any = type(module)
    # Accelerate's device map wraps `forward`, and keeps the method that it found.
    is_wrapped = "_old_forward" in vars(module)
    found = vars(module).get("_old_forward" if is_wrapped else "forward")
    is_usual = found is None or getattr(found, "__func__", None) is original.forward
    if not is_usual and not hub.has_kernel(module):
        raise MismatchError("it has a forward of its own, so patch the model before that is set")
    subclass: Any = classes.subclass_of(original)
    with hub.without_kernels(sys.modules[original.__module__]):
        probe.check(original.__name__, lambda: replacement.stages(Trial(probe, module, subclass)))
    module.__class__ = subclass
    hub.forget_kernel(module)
    if is_wrapped:
        module._old_forward = MethodType(subclass.forward, module)
    elif found is not None:
        del module.forward


def _why_not_on_devices(model: nn.Module) -> str | None:
    examples = {each.device: each for each in model.parameters()}.values()
    reasons = (_choice.why_not_on_device(each) for each in examples if custom_op.is_on_gpu(each))
    return next(filter(None, reasons), None)


def _record(report: Report, path: str, module: Any, replacement: ModuleType) -> None:
    """Notes a module that has been replaced. Two of the replacements decide anew at each call."""
    reason = backbone.why_not_now(module, {}) if replacement is backbone else None
    if reason not in (None, choice.NOT_YET):
        report.left[path] = f"attention, as {reason}"
    elif replacement is loss and (reason := loss.why_not_fused(module.lm_head)):
        report.changed[path] = "the loss"
        report.left[f"{path}.lm_head".lstrip(".")] = f"it makes all its logits, as {reason}"
    else:
        report.changed[path] = replacement.WHAT


def _visit(probe: Probe, report: Report, path: str, module: nn.Module) -> None:
    if is_patched(module):
        report.left[path] = "it is patched already"
    elif replacement := _replacement(module):
        try:
            _replace(probe, module, replacement)
        except MismatchError as error:
            report.left[path] = str(error)
        else:
            _record(report, path, module, replacement)


def _completed(found: Report, named: dict[str, nn.Module]) -> Report:
    """Puts the entries in the model's order, and adds the outermost modules that are unknown."""
    report, unknown = Report({}, {}), "?"
    for path, module in named.items():
        for ours, theirs in ((report.changed, found.changed), (report.left, found.left)):
            ours.update({path: theirs[path]} if path in theirs else {})
        if path in report.changed or path in report.left or path.startswith(unknown):
            continue
        if _has_head(module) or _NOTABLE.search(type(module).__name__):
            report.left[path] = f"opkiln does not know {type(module).__name__}"
            unknown = unknown if _has_head(module) else f"{path}."
    return report


def patch(model: nn.Module) -> Report:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if reason := _why_not_on_devices(model):
        return Report({}, {"": reason})
    found, named = Report({}, {}), dict(model.named_modules())
    cpu, outside_autocast = torch.device("cpu"), torch.autocast("cpu", enabled=False)
    with torch.inference_mode(False), torch.enable_grad(), cpu, outside_autocast:
        probe = Probe(cpu)
        for path, module in reversed(named.items()):  # A module comes after its parts.
            _visit(probe, found, path, module)
    return _completed(found, named)

"""A used instance of every public class, to pickle. All of them are on the CPU.

Run as a script, this saves them to the path given. Each saved/*/pickles.pt was written that way by
the release that its folder is named for, and must never be written again.
"""

import sys
from typing import Any

import torch

from opkiln import nn, ops, optim, transformers

FEATURES = 8


def values(*shape: int, phase: float = 0.0) -> torch.Tensor:
    """Returns varied numbers that do not depend on torch's random generator."""
    count = torch.Size(shape).numel()
    return torch.arange(count, dtype=torch.float64).add(phase).sin().float().view(shape)


def step(optimizer: torch.optim.Optimizer, phase: float) -> None:
    for group in optimizer.param_groups:
        for param in group["params"]:
            param.grad = values(*param.shape, phase=phase).to(param.dtype)
    optimizer.step()


def _stepped(kind: Any, **options: Any) -> Any:
    """The second group turns on the options that opkiln adds to torch's."""
    plain, narrow = (torch.nn.Parameter(values(5).to(t)) for t in (torch.float32, torch.bfloat16))
    extras = {"state_dtype": torch.float32, "stochastic_rounding": True, "seed": 7}
    groups = [{"params": [plain]}, {"params": [narrow], **extras}]
    optimizer = kind(groups, lr=0.1, weight_decay=0.1, max_grad_norm=1.0, **options)
    step(optimizer, phase=1.0)
    return optimizer


def _stepped_in_8_bits(kind: Any) -> Any:
    """Only the second parameter is large enough for its state to be quantized."""
    params = [torch.nn.Parameter(values(size)) for size in (5, 4100)]
    optimizer = kind(params, lr=0.1, weight_decay=0.1, max_grad_norm=1.0)
    step(optimizer, phase=1.0)
    return optimizer


def _filled(module: torch.nn.Module) -> Any:
    for phase, param in enumerate(module.parameters()):
        param.detach().copy_(values(*param.shape, phase=phase))
    return module


def _called(module: torch.nn.Module) -> torch.nn.Module:
    """A forward pass could leave a cached object on the module."""
    module(values(2, FEATURES))
    return module


def examples() -> dict[str, Any]:
    linear = _filled(torch.nn.Linear(FEATURES, 3))
    model = _filled(torch.nn.Sequential(torch.nn.Linear(FEATURES, 4), nn.RMSNorm(4)))
    return {
        "Adagrad": _stepped(optim.Adagrad),
        "Adam": _stepped(optim.Adam, amsgrad=True),
        "Adam8bit": _stepped_in_8_bits(optim.Adam8bit),
        "AdamW": _stepped(optim.AdamW),
        "AdamW8bit": _stepped_in_8_bits(optim.AdamW8bit),
        "Lamb": _stepped(optim.Lamb),
        "Lion": _stepped(optim.Lion),
        "FP6Linear": _called(nn.FP6Linear.from_linear(linear)),
        "LayerNorm": _called(_filled(nn.LayerNorm(FEATURES))),
        "RMSNorm": _called(_filled(nn.RMSNorm(FEATURES))),
        "converted model": _called(nn.convert_to_fp6(model)),
        "Quantized integers": ops.quantize(values(2, FEATURES), "int4", symmetric=False),
        "Quantized floats": ops.quantize(values(2, FEATURES), "e4m3"),
        "Report": transformers.Report({"norm": "RMSNorm"}, {}),
    }


if __name__ == "__main__":
    torch.save(examples(), sys.argv[1])

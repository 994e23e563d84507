"""One comparison with float64, and the child process that runs one family's checks."""

import importlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from opkiln import _catalog, _requirements
from opkiln._child import Tell


class Check(NamedTuple):
    name: str
    actual: torch.Tensor
    expected: torch.Tensor  # In float64, on the host.
    # How far each element may be off, beyond the rounding to its own dtype.
    slack: float | torch.Tensor = 1e-6

    def error(self) -> float:
        """Returns the worst element's error, as a share of what it is allowed."""
        rounding = torch.finfo(self.actual.dtype).eps / 2 + 5e-7
        allowed = rounding * self.expected.abs() + self.slack
        shares = (self.actual.cpu().double() - self.expected).abs() / allowed
        return shares.nan_to_num(nan=math.inf, posinf=math.inf).max().item()


Checks = Iterator[Check]


def run_family(tell: Tell, family: str, device_name: str) -> None:
    """Checks the family's kernels, and then each of its DeepSpeed ops that runs on the device."""
    _requirements.require_torch()
    torch.manual_seed(0)
    torch.set_num_threads(2)  # Other devices' families run at the same time.
    device = torch.device(device_name)
    module = importlib.import_module(f"opkiln.selftest._families.{family}")
    ops = [
        op.deepspeed_name
        for op in _catalog.OPS
        if op.family == family and (op.gpu_families or device.type == "cpu")
    ]
    errors: dict[str, float | None] = {}
    for function in [family, *ops]:
        for check in getattr(module, function)(device):
            error = check.error()
            # JSON has no way to write a number that is not finite.
            errors[check.name] = round(error, 3) if math.isfinite(error) else None
        tell(errors=errors)

"""Fused optimizers for parameters on AMD GPUs, NVIDIA GPUs and the CPU."""

from opkiln._requirements import require_torch as _require_torch

_require_torch()

from opkiln.optim._adagrad import Adagrad
from opkiln.optim._adam import Adam, AdamW
from opkiln.optim._lamb import Lamb
from opkiln.optim._lion import Lion

__all__ = ["Adagrad", "Adam", "AdamW", "Lamb", "Lion"]

for _name in __all__:
    globals()[_name].__module__ = __name__  # Pickled optimizers name their class by this.

"""Fused optimizers for parameters on AMD GPUs, NVIDIA GPUs and the CPU.

Each is a `torch.optim.Optimizer`. Parameters are float32, float16 or bfloat16 tensors of any shape
and strides, and one optimizer may mix dtypes and devices. Arithmetic is in float32, in opkiln's own
kernels on the CPU too.

In the formulas, `p` is a parameter, `g` its gradient (after unscaling, clipping and `maximize`),
and `t` the number of steps in which it has had a gradient, counting this one. The moments `m` and
`v` start as zeros. A parameter's state is made at its first step, and its moments have the
parameter's shape.
"""

from opkiln._requirements import require_torch as _require_torch

_require_torch()

from opkiln.optim._adagrad import Adagrad
from opkiln.optim._adam import Adam, AdamW
from opkiln.optim._adam8bit import Adam8bit, AdamW8bit
from opkiln.optim._lamb import Lamb
from opkiln.optim._lion import Lion

__all__ = ["Adagrad", "Adam", "Adam8bit", "AdamW", "AdamW8bit", "Lamb", "Lion"]

for _name in __all__:
    globals()[_name].__module__ = __name__  # Pickled optimizers name their class by this.

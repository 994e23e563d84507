"""Gathers the calls of one `FusedLamb.step`, which makes one for each tensor.

One by one they would keep the GPU waiting for Python, and be slower than DeepSpeed's own op.
"""

import functools
from typing import Any

from opkiln._code_objects import NoCodeError
from opkiln.deepspeed._hook.serving import ServedOp


class _Recorder:
    def __init__(self) -> None:
        self.calls: list[tuple[Any, ...]] = []

    def lamb(self, *arguments: Any) -> None:
        self.calls.append(arguments)


def _run(op: ServedOp, calls: list[tuple[Any, ...]]) -> list[Any]:
    from opkiln.deepspeed._ops import fused_lamb

    try:
        return fused_lamb.together(calls)
    except NoCodeError:  # Nothing has changed, and the op knows whom to hand each call to.
        return [op.lamb(*arguments) for arguments in calls]


def patch(module: Any) -> None:
    step = module.FusedLamb.step
    if getattr(step, "hooked", False):  # torch has put its step hooks around it. They stay outside.
        step = step.__wrapped__

    @functools.wraps(step)
    def gathering(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        op = getattr(optimizer, "fused_lamb_cuda", None)
        if not isinstance(op, ServedOp):
            return step(optimizer, *args, **kwargs)
        recorder = optimizer.fused_lamb_cuda = _Recorder()
        try:
            return step(optimizer, *args, **kwargs)
        finally:  # If it stopped halfway, it has still counted a step for those before.
            optimizer.fused_lamb_cuda = op
            optimizer.lamb_coeffs[:] = _run(op, recorder.calls)

    if step is not module.FusedLamb.step:
        gathering = module.FusedLamb.profile_hook_step(gathering)
        vars(gathering)["hooked"] = True
    module.FusedLamb.step = gathering

"""Batches the per-tensor op calls of one `FusedLamb.step` into a multi-tensor update.

Run one by one, the calls would keep the GPU waiting for Python, and be slower than DeepSpeed's op.
"""

from typing import Any

from opkiln._code_objects import NoCodeError
from opkiln.deepspeed._hook.serving import ServedOp
from opkiln.deepspeed._patches import steps


class _Recorder:
    """Takes the op's place during a step, and records the calls without running them."""

    def __init__(self) -> None:
        self.calls: list[tuple[Any, ...]] = []

    def lamb(self, *arguments: Any) -> None:
        self.calls.append(arguments)


def _run(op: ServedOp, calls: list[tuple[Any, ...]]) -> list[Any]:
    from opkiln.deepspeed._ops import fused_lamb

    try:
        return fused_lamb.together(calls)
    except NoCodeError:  # No tensor has changed, and `op.lamb` falls back to DeepSpeed's build.
        return [op.lamb(*arguments) for arguments in calls]


def _gathering(step: steps.Step) -> steps.Step:
    def gathering(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        op = getattr(optimizer, "fused_lamb_cuda", None)
        if not isinstance(op, ServedOp):
            return step(optimizer, *args, **kwargs)
        recorder = optimizer.fused_lamb_cuda = _Recorder()
        try:
            return step(optimizer, *args, **kwargs)
        finally:  # A step that raised has already advanced the counts of the recorded tensors.
            optimizer.fused_lamb_cuda = op
            optimizer.lamb_coeffs[:] = _run(op, recorder.calls)

    return gathering


def patch(module: Any) -> None:
    steps.wrap(module.FusedLamb, _gathering)

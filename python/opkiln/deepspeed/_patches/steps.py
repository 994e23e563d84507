"""Replaces the `step` of one of DeepSpeed's optimizer classes."""

import functools
from collections.abc import Callable
from typing import Any

Step = Callable[..., Any]


def wrap(kind: Any, wrapping: Callable[[Step], Step]) -> None:
    """`wrapping` takes DeepSpeed's own step to the new one."""
    # torch wraps `step` to run the step hooks, and that wrapper must stay outermost.
    is_hooked = getattr(kind.step, "hooked", False)
    own = kind.step.__wrapped__ if is_hooked else kind.step
    step = functools.wraps(own)(wrapping(own))
    if is_hooked:
        step = kind.profile_hook_step(step)
        vars(step)["hooked"] = True
    kind.step = step

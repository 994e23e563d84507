"""Lets DeepSpeed's `ccl` backend run without oneCCL, and keeps its collectives right.

DeepSpeed chooses that backend only if oneCCL's bindings for torch are installed. Without them, the
one change is that gloo stands in for a `ccl` that is asked for by name.
"""

import functools
import sys
from typing import Any

from opkiln.deepspeed._hook import serving

_OP = "deepspeed_ccl_comm"
# `CCLBackend` hands these to torch, but drops the handle of an asynchronous call and the result of
# `recv`, misnames an argument of `scatter`, and sums `inference_all_reduce` over all ranks whatever
# its group. Its base class does none of that.
_BY_TORCH = (
    "all_gather",
    "all_gather_into_tensor",
    "all_to_all_single",
    "gather",
    "inference_all_reduce",
    "monitored_barrier",
    "recv",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_tensor",
    "scatter",
    "send",
)


def _has_our_op(backend: Any) -> bool:
    """Whether it is a ServedOp, which torch.compile would take for a plain module."""
    op = backend.ccl_comm_op
    return op is not None and "_load_own" in op.__dict__


def _inherit(kind: Any, name: str) -> None:
    own, base = getattr(kind, name), kind.__base__

    @functools.wraps(own)
    def method(backend: Any, *args: Any, **kwargs: Any) -> Any:
        if _has_our_op(backend):
            return getattr(base, name)(backend, *args, **kwargs)
        return own(backend, *args, **kwargs)

    setattr(kind, name, method)


def _list_ranks_of_world(kind: Any) -> None:
    own = kind.get_all_ranks_from_group

    @functools.wraps(own)
    def listing(backend: Any, group: Any) -> Any:
        # DeepSpeed counts ranks until torch refuses one, which for the default group it never does.
        return own(backend, None if group is backend.get_world_group() else group)

    kind.get_all_ranks_from_group = listing


def _connect_by_gloo(kind: Any) -> None:
    own = kind.init_process_group

    @functools.wraps(own)
    def connecting(self: Any, backend: Any, *args: Any, **kwargs: Any) -> Any:
        from deepspeed.accelerator import get_accelerator
        from torch import distributed

        is_lacking = backend == "ccl" and backend not in distributed.Backend.backend_list
        if is_lacking and get_accelerator()._name == "cpu" and serving.is_offered(_OP):
            if not distributed.is_initialized():
                print("opkiln: torch has no ccl backend, so gloo stands in.", file=sys.stderr)
            backend = "gloo"
        return own(self, backend, *args, **kwargs)

    kind.init_process_group = connecting


def patch(module: Any) -> None:
    _connect_by_gloo(module.TorchBackend)
    _list_ranks_of_world(module.CCLBackend)
    for name in _BY_TORCH:
        _inherit(module.CCLBackend, name)

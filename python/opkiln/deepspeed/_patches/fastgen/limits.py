"""Lifts the limits that FastGen's Python enforces for the sake of DeepSpeed's own kernels."""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from opkiln.deepspeed._hook import serving

OP = "ragged_device_ops"
_PASSING_SIZE = 16  # Every check of a head size or a count of channels accepts this.


class _Sizes(list[int]):
    """DeepSpeed's list of the sizes that its kernel takes. Ours does its own checking."""

    def __contains__(self, size: object) -> bool:
        return serving.serves(OP) or super().__contains__(size)


def _accept_any_size(kind: Any, op: str) -> None:
    """The constructor's first argument is a size that it checks and does not keep."""
    own = kind.__init__

    @functools.wraps(own)
    def __init__(kernel: Any, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(own).bind(kernel, *args, **kwargs)
        if serving.serves(op):
            call.arguments[list(call.arguments)[1]] = _PASSING_SIZE
        own(*call.args, **call.kwargs)

    kind.__init__ = __init__


def _accept_any_top_k(kind: Any) -> None:
    own = kind.supports_config

    @functools.wraps(own)
    def supports_config(config: Any) -> Any:
        if config.top_k > 0 and serving.serves(OP):
            config = copy.copy(config)
            config.top_k = 1
        return own(config)

    kind.supports_config = staticmethod(supports_config)


def _queries_in_atom(head_size: int) -> int:
    """Our kernel cuts up the queries itself, and DeepSpeed has room for one atom a sequence."""
    return 2**28


def _tokens_in_block(head_size: int) -> int:
    """These are DeepSpeed's usual sizes, in which users count the cache's memory."""
    return 128 if head_size <= 64 else 64


def _replace(name: str, ours: Callable[[int], int], modules: Sequence[ModuleType]) -> None:
    """DeepSpeed's function asks for NVIDIA's capability, and several modules import it by name."""
    holders = [each for each in modules if name in vars(each)]
    own = getattr(holders[0], name)

    @functools.wraps(own)
    def routed(head_size: int) -> Any:
        return (ours if serving.serves(OP) else own)(head_size)

    for each in holders:
        setattr(each, name, routed)


def patch(package: Any, modules: Sequence[ModuleType]) -> None:
    ragged, core = package.kernels.ragged_ops, package.kernels.core_ops
    writers = "BlockedRotaryEmbeddings", "BlockedTrainedRotaryEmbeddings", "LinearBlockedKVCopy"
    for kind in (getattr(ragged, each) for each in writers):
        kind.supported_head_sizes = _Sizes(kind.supported_head_sizes)
        kind.supported_q_ratios = _Sizes(kind.supported_q_ratios)
    _accept_any_size(ragged.BlockedFlashAttn, OP)
    _accept_any_size(core.CUDABiasActivation, "inference_core_ops")
    _accept_any_top_k(package.modules.implementations.moe.DSMultiGemmMoE)
    _replace("get_q_block_size", _queries_in_atom, modules)
    _replace("get_kv_block_size", _tokens_in_block, modules)

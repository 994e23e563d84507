"""Sends an all-reduce to the shared-memory op only if it is a sum over the whole world.

The op takes neither a process group nor a reduction operator, yet DeepSpeed calls it for all.
"""

import functools
from typing import Any

from opkiln.deepspeed._hook.serving import ServedOp


def patch(module: Any) -> None:
    import torch

    own = module.TorchBackend.inference_all_reduce
    sum_op, distributed = module.ReduceOp.SUM, torch.distributed

    @functools.wraps(own)
    def routed(backend: Any, tensor: torch.Tensor, op: Any, group: Any = None) -> Any:
        served = getattr(backend, "shm_comm_op", None)
        if not isinstance(served, ServedOp):
            return own(backend, tensor, op, group)
        is_sum = op is sum_op or backend._reduce_op(op) == distributed.ReduceOp.SUM
        is_world = (
            group is None or distributed.get_world_size(group) == distributed.get_world_size()
        )
        if not (is_sum and is_world and tensor.is_cpu):
            return distributed.all_reduce(tensor, backend._reduce_op(op), group)
        if torch.compiler.is_compiling():
            return torch.ops.deepspeed.inference_all_reduce_(tensor)
        return served.all_reduce_(tensor)

    module.TorchBackend.inference_all_reduce = routed

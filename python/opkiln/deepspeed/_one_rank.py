"""Gives DeepSpeed a process group in a process that no launcher started."""

import atexit
import os


def start() -> None:
    """With no launcher, DeepSpeed would import mpi4py to learn that this process is alone."""
    from deepspeed.accelerator import get_accelerator
    from torch import distributed

    if "RANK" not in os.environ and not distributed.is_initialized():
        backend = "gloo" if get_accelerator()._name == "cpu" else "nccl"
        distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
        atexit.register(
            lambda: distributed.is_initialized() and distributed.destroy_process_group()
        )

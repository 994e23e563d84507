"""The ranks of a distributed test. They are forks, so that none has to import torch again."""

import multiprocessing
import os

import torch

from tests.support import imports, processes


def _as_launched(rank, variables, finished, function, arguments):
    os.environ.update(variables, RANK=str(rank), LOCAL_RANK=str(rank % 2))
    torch.set_num_threads(1)
    function(rank, *arguments)
    finished.wait()  # Rank 0 serves the store, which the others may still be reading.


def run(count, function, *arguments):
    """Calls `function(rank, *arguments)` on nodes of two ranks, and raises if any rank fails."""
    variables = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(processes.free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": str(count),
        "LOCAL_SIZE": "2",  # DeepSpeed's CPU accelerator counts this many devices in a node.
    }
    torch.optim.SGD([torch.ones(1)])  # The first optimizer imports torch's compiler.
    imports.freeze()  # A collection in a fork would copy every page that it walks.
    finished = multiprocessing.get_context("fork").Barrier(count)
    torch.multiprocessing.start_processes(
        _as_launched, (variables, finished, function, arguments), count, start_method="fork"
    )

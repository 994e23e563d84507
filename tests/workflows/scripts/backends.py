"""Trains on two ranks over each of the CPU accelerator's backends, and saves what rank 0 saw."""

import sys
from pathlib import Path

import torch

import opkiln.deepspeed
from tests.support import ranks
from tests.workflows import problem, watching

opkiln.deepspeed.enable()
import deepspeed  # noqa: E402

from tests.workflows import engines  # noqa: E402


def train(rank: int, backend: str, folder: Path) -> None:
    if backend == "beside oneCCL":  # This is all that its bindings change in DeepSpeed.
        deepspeed.get_accelerator()._communication_backend_name = "ccl"
    weights = {}
    with watching.no_compiler(), watching.served_calls() as calls:
        deepspeed.init_distributed("ccl" if backend == "ccl by name" else None)
        for stage in (1, 3):
            engine = engines.start(engines.config(stage, rule="AdamW"))
            engines.train(engine, problem.batches(rank))
            weights[stage] = engines.weights(engine)
    if rank == 0:
        torch.save((deepspeed.__version__, sorted(calls), weights), folder / backend)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        ranks.run(2, train, name, Path(sys.argv[1]))

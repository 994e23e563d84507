"""What a launcher starts on each rank. It saves its results in the directory that it is given."""

import sys
from pathlib import Path

import deepspeed
import torch

from tests.workflows import engines, problem, watching

CONFIGS = {
    "plain": engines.config(3, rule="AdamW", clip=1.0),
    "offloaded": engines.config(2, rule="AdamW", clip=1.0, offload=True, dtype=torch.bfloat16),
}


def main() -> None:
    deepspeed.init_distributed()
    rank, results = torch.distributed.get_rank(), {}
    for name, config in CONFIGS.items():
        with watching.no_compiler(), watching.served_calls() as calls:
            engine = engines.start(config)
            engines.train(engine, problem.batches(rank))
        results[name] = engines.weights(engine), sorted(calls)
    torch.save(results, Path(sys.argv[-1]) / f"{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()

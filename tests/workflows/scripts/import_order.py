"""Imports modules in the order given, then offloads opkiln's Lion through Accelerate."""

import importlib
import sys


def main() -> None:
    result, *modules = sys.argv[1:]
    for name in modules:
        assert name not in sys.modules, f"{name} was imported ahead of its turn"
        importlib.import_module(name)

    import accelerate
    import torch

    import opkiln.optim
    from tests.workflows import engines, problem, references, watching

    watching.no_compiler().start()
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    plugin = accelerate.DeepSpeedPlugin(hf_ds_config=engines.config(2, offload=True))
    accelerator = accelerate.Accelerator(deepspeed_plugin=plugin)
    model = problem.Model()
    ours = opkiln.optim.Lion(problem.groups(model), **references.OPTIONS["Lion"])
    engine, _ = accelerator.prepare(model, ours)
    for batch in problem.batches():
        accelerator.backward(engine(batch))  # Under DeepSpeed, this steps too.
    torch.save((engines.weights(engine), engine.optimizer.optimizer is ours), result)


if __name__ == "__main__":
    main()

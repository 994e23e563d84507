"""Steps the model in ZenFlow's optimizer process, and saves the result in the file it is given.

DeepSpeed starts and runs that process, but this script stands in for its engine. With ZenFlow's
overlapped step, that of 0.20.3 fails in its own Python on the CPU accelerator, at stages 2 and 3.
"""

import sys
from types import SimpleNamespace

import deepspeed
import torch
from deepspeed.runtime.zenflow import zenflow_utils

from tests.workflows import problem, references, watching

# The optimizer's process imports this file too.
watching.no_compiler().start()


def main() -> None:
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    deepspeed.init_distributed()
    model = problem.Model()
    params = list(model.parameters())
    for param in params:
        param.overlap_grad = [torch.zeros_like(param), torch.zeros_like(param)]
    owner = SimpleNamespace(
        zf_stage3=True, fp32_partitioned_groups_flat=params, pt_reserved_cores_perc=0.5
    )
    # Each parameter is a group: its rate, betas, epsilon, weight decay and bias correction.
    options = references.OPTIONS["AdamW"]
    decays = [options["weight_decay"] if param.ndim > 1 else 0.0 for param in params]
    groups = [(options["lr"], *options["betas"], options["eps"], decay, 1) for decay in decays]
    columns = [list(column) for column in zip(*groups, strict=True)]

    with watching.served_calls() as calls:
        zenflow_utils.start_optimizer_process(owner)
        control = owner.zf_ctrl.data_ptr()
        for done, batch in enumerate(problem.batches()):
            for param, grad in zip(params, torch.autograd.grad(model(batch), params), strict=True):
                param.overlap_grad[done % 2].copy_(grad)
            owner.zf_op.zenflow_adam_submit(control, done % 2, done + 1, *columns)
            assert owner.zf_op.zenflow_adam_wait(control, 60), "the step did not end"
    copies = {name: param.stale_param for name, param in model.named_parameters()}
    torch.save((problem.weights(model), copies, sorted(calls)), sys.argv[1])


if __name__ == "__main__":
    main()

"""The norm of all the gradients of a step, left where the update's kernels can read it."""

from collections.abc import Sequence

import torch

from opkiln import _native
from opkiln._multi_tensor.job import SHARED_FAMILY, Job
from opkiln._multi_tensor.update import GRAD


def _add_up(jobs: Sequence[Job]) -> torch.Tensor:
    """Returns the sum of the squared gradients of jobs that share one device and one sharding."""
    total, first = jobs[0].new_floats(_native.FLOATS_IN_TOTALS), True
    adding = jobs[0].device.kernel(SHARED_FAMILY, "add_partials")
    for job in jobs:
        options, _ = job.pack(job.update.step._replace(lr=0.0))
        for batch, _, _ in job.batches:
            squaring = job.device.kernel(SHARED_FAMILY, f"grad_squares_{batch.dtypes[GRAD]}")
            partials = job.new_floats(batch.partials_for_grad_squares(job.queue))
            addresses = partials.data_ptr(), total.data_ptr()
            batch.add_grad_squares(job.queue, squaring, adding, options, *addresses, first)
            first = False
    if (sharding := jobs[0].update.sharding) is not None:
        sharding.add_up(total[:1])
    return total[:1]


def squared(jobs: Sequence[Job]) -> torch.Tensor:
    """Returns the squared global norm. The host waits only if CPU and GPU gradients are mixed."""
    kinds: dict[object, list[Job]] = {}
    for job in jobs:
        kinds.setdefault((job.place, job.update.sharding), []).append(job)
    total, *others = map(_add_up, kinds.values())
    for other in others:
        total += other.to(total.device)
    return total

"""Describes a benchmark of optimizers, and runs it on the harness."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from opkiln.bench import _harness
from opkiln.bench._gpu import Gpu
from opkiln.bench._harness import Outcomes, Samples
from opkiln.bench._host import Host
from opkiln.bench._peers import OptimizerFactory
from opkiln.bench._results import milliseconds
from opkiln.bench._workloads import Shape

# Takes a parameter, its gradient and the norm of all gradients, in float64, to the change that the
# first step must make.
FirstStep = Callable[[torch.Tensor, torch.Tensor, float], torch.Tensor]


class OptimizerBenchmark(NamedTuple):
    name: str
    passes: int  # How many times any implementation must move as many bytes as the parameters have.
    options: dict[str, float]
    first_step: FirstStep
    contenders: dict[str, OptimizerFactory]  # opkiln's own interface comes first.


def random_parameters(
    shapes: Sequence[Shape], dtype: str, device: torch.device
) -> list[torch.Tensor]:
    torch.manual_seed(0)
    params: list[torch.Tensor] = []
    for shape in shapes:
        values = torch.randn(shape, dtype=getattr(torch, dtype), device=device) * 0.02
        params.append(torch.nn.Parameter(values))
        grad = torch.randn_like(values)
        # Implementations of Lion disagree about the sign of zero.
        params[-1].grad = grad.masked_fill_(grad == 0, 1.0)
    return params


def _pieces(tensors: Iterable[torch.Tensor | None]) -> Iterator[torch.Tensor]:
    """Splits CPU tensors, whose large temporaries would cost seconds of page faults.

    That is sound because only elementwise optimizers are timed on the CPU.
    """
    for tensor in tensors:
        assert tensor is not None
        yield from tensor.flatten().split(2**19) if tensor.is_cpu else [tensor]


def _is_right_first_step(
    benchmark: OptimizerBenchmark, params: list[torch.Tensor], before: list[torch.Tensor]
) -> bool:
    grads = list(_pieces(param.grad for param in params))
    norm = torch.stack([grad.double().norm() for grad in grads]).norm().item()
    wrong = before[0].new_zeros((), dtype=torch.bool)
    for param, grad, old in zip(_pieces(params), grads, _pieces(before), strict=True):
        change = benchmark.first_step(old.double(), grad.double(), norm)
        expected = old + change
        tolerance = torch.finfo(param.dtype).eps * expected.abs() + change.abs().max() / 100
        wrong |= ~((param - expected).abs() <= tolerance).all()
    return not wrong


@torch.no_grad()
def run(
    clock: Gpu | Host, benchmark: OptimizerBenchmark, work: str, shapes: Sequence[Shape], dtype: str
) -> Outcomes:
    """Yields a note for each peer that is left out, and the comparison."""
    params = random_parameters(shapes, dtype, clock.device)
    initial = [param.clone() for param in params]

    def after_first_step(factory: OptimizerFactory) -> torch.optim.Optimizer:
        """Each turn makes a new optimizer, so that only one contender's state is in memory."""
        torch._foreach_copy_(params, initial)
        optimizer = factory(params, **benchmark.options)
        optimizer.step()
        return optimizer

    def is_right(factory: OptimizerFactory) -> bool:
        after_first_step(factory)
        return _is_right_first_step(benchmark, params, initial)

    def sample(factory: OptimizerFactory) -> Samples:
        step = after_first_step(factory).step
        in_a_loop, pairs = clock.seconds_in_a_loop(step), clock.seconds_from_idle(step)
        # The host's time is taken from idle, as the launches of two steps may fill the queue.
        from_idle, on_host = [each for each, _ in pairs], [each for _, each in pairs]
        return Samples(in_a_loop, from_idle, on_host=on_host)

    def on_gpu(factory: OptimizerFactory, on_host: float) -> float | None:
        if isinstance(clock, Host):
            return None
        return clock.seconds_on_gpu(after_first_step(factory).step, on_host)

    fault = "took a wrong step or changed the gradient"
    verified, notes = _harness.verify(work, benchmark.contenders.items(), is_right, fault)
    yield from notes
    bandwidth = clock.copy_bandwidth()
    least_bytes = benchmark.passes * sum(param.nbytes for param in params)
    limit = milliseconds(least_bytes / bandwidth) if bandwidth else None
    yield _harness.compare(work, verified, sample, on_gpu=on_gpu, limit=limit)

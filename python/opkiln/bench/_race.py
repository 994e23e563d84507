"""Times optimizers against each other, once each has shown that it takes the right step."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch

from opkiln.bench._peers import Contender
from opkiln.bench._results import BenchmarkError, Comparison, Timing, is_peer, milliseconds
from opkiln.bench._workloads import Shape

_ROUNDS = 3  # The contenders take turns, as a shared host changes speed from second to second.

Work = Callable[[], object]
# From a parameter, its gradient and the norm of all gradients, in float64: its first change.
FirstStep = Callable[[torch.Tensor, torch.Tensor, float], torch.Tensor]


class Clock(Protocol):
    device: torch.device

    def seconds_in_a_loop(self, work: Work) -> list[float]: ...
    def seconds_from_idle(self, work: Work) -> list[float]: ...
    def copy_bandwidth(self) -> float | None: ...


class Race(NamedTuple):
    name: str
    passes: int  # Over the parameters' bytes, that any implementation must make.
    options: dict[str, float]
    first_step: FirstStep
    contenders: dict[str, Contender]  # opkiln's own interface comes first.


def random_parameters(
    shapes: Sequence[Shape], dtype: str, device: torch.device
) -> list[torch.Tensor]:
    torch.manual_seed(0)
    params: list[torch.Tensor] = []
    for shape in shapes:
        values = torch.randn(shape, dtype=getattr(torch, dtype), device=device) * 0.02
        params.append(torch.nn.Parameter(values))
        grad = torch.randn_like(values)
        params[-1].grad = grad.masked_fill_(grad == 0, 1.0)  # Lions disagree about zero.
    return params


def _pieces(tensors: Iterable[torch.Tensor | None]) -> Iterator[torch.Tensor]:
    """On the CPU, where only elementwise rules race, large temporaries cost seconds of faults."""
    for tensor in tensors:
        assert tensor is not None
        yield from tensor.flatten().split(2**19) if tensor.is_cpu else [tensor]


def _is_right_first_step(
    race: Race, params: list[torch.Tensor], before: list[torch.Tensor]
) -> bool:
    grads = list(_pieces(param.grad for param in params))
    norm = torch.stack([grad.double().norm() for grad in grads]).norm().item()
    wrong = before[0].new_zeros((), dtype=torch.bool)
    for param, grad, old in zip(_pieces(params), grads, _pieces(before), strict=True):
        change = race.first_step(old.double(), grad.double(), norm)
        expected = old + change
        tolerance = torch.finfo(param.dtype).eps * expected.abs() + change.abs().max() / 100
        wrong |= ~((param - expected).abs() <= tolerance).all()
    return not wrong


def _milliseconds(seconds: Sequence[float]) -> float:
    return milliseconds(statistics.median(seconds))


@torch.no_grad()
def run(
    clock: Clock, race: Race, work: str, shapes: Sequence[Shape], dtype: str
) -> Iterator[Comparison | str]:
    """Yields a note for each peer that is left out, and the comparison."""
    params = random_parameters(shapes, dtype, clock.device)
    initial = [param.clone() for param in params]
    samples: dict[str, tuple[list[float], list[float]]] = {
        name: ([], []) for name in race.contenders
    }
    for turn, (name, contender) in enumerate([*race.contenders.items()] * _ROUNDS):
        if name not in samples:
            continue
        torch._foreach_copy_(params, initial)
        optimizer = contender(params, **race.options)
        optimizer.step()
        if turn >= len(race.contenders) or _is_right_first_step(race, params, initial):
            samples[name][0].extend(clock.seconds_in_a_loop(optimizer.step))
            samples[name][1].extend(clock.seconds_from_idle(optimizer.step))
        elif is_peer(name):
            del samples[name]
            yield f"{work}: {name} took a wrong step or changed the gradient, and is left out."
        else:
            raise BenchmarkError(f"{name} took a wrong step, so its time would mean nothing.")
        del optimizer
    timings = [
        Timing(name, _milliseconds(in_a_loop), _milliseconds(from_idle) if from_idle else None)
        for name, (in_a_loop, from_idle) in samples.items()
    ]
    bandwidth, least_bytes = clock.copy_bandwidth(), race.passes * sum(p.nbytes for p in params)
    yield Comparison(work, bandwidth and _milliseconds([least_bytes / bandwidth]), timings)

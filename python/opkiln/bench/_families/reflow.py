"""A step of Reflow's ops beside DeepSpeed's own builds, in the calls that ZeRO-3 makes.

The step is both of its passes: the new 16-bit weights, and then the master weights and the state.
In `reflow` the first pass also copies the weights to the GPU, and in `cpu-reflow` they stay on the
host, as they do when the parameters are offloaded too.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from opkiln.bench import _harness, _peers
from opkiln.bench._harness import Outcomes, Samples
from opkiln.bench._host import Host
from opkiln.bench._settings import Settings

ON_GPU = ["reflow"]
ON_CPU = ["cpu-reflow"]

# DeepSpeed's elements in one call of each pass, and in one copy.
_BUCKET, _SLICE, _CHUNK = 50_000_000, 2**25, 2**23
_ID, _LR, _DECAY, _LOSS_SCALE = 0, 1e-3, 0.1, 4.0
_CHECKED = slice(None, None, 1021)  # The elements that are compared with float64.


class _Rule(NamedTuple):
    title: str
    name: str
    states: int
    numbers: tuple[float, ...]  # From the learning rate on, as the op takes them.


_RULES = (
    _Rule("AdamW", "adam", 2, (_LR, 0.9, 0.999, 1e-8, _DECAY, True)),
    _Rule("Lion", "lion", 1, (_LR, 0.9, 0.99, _DECAY)),
)


class _Partition:
    """One flat group of parameters, with the buffers that Reflow keeps for it."""

    def __init__(self, size: int, dtype: torch.dtype, device: torch.device) -> None:
        self.is_on_gpu = device.type != "cpu"
        halves = functools.partial(torch.zeros, size, dtype=dtype)
        self.grads, self.output = (halves(pin_memory=self.is_on_gpu) for _ in range(2))
        self.weights = halves(device=device) if self.is_on_gpu else self.output
        self.stream = torch.cuda.Stream() if self.is_on_gpu else None
        self.master, *self.state = (torch.zeros(size) for _ in range(3))
        generator = torch.Generator().manual_seed(0)
        self._pattern = torch.rand(min(size, 1_000_003), generator=generator) + 0.5
        self._pattern[1::2].neg_()  # No gradient is near zero, where the rules' signs would differ.
        self._fill(self.grads, 1.0)

    def _fill(self, tensor: torch.Tensor, scale: float) -> None:
        for piece in tensor.split(len(self._pattern)):
            piece.copy_(self._pattern[: len(piece)] * scale)

    def reset(self) -> None:
        self._fill(self.master, 0.02)
        for tensor in (*self.state, self.output, self.weights):
            tensor.zero_()
        if self.is_on_gpu:
            torch.cuda.synchronize()

    def pieces(self, rule: _Rule, size: int) -> Iterator[tuple[torch.Tensor, ...]]:
        """Yields the operands of each call, and last its output."""
        tensors = self.master, self.grads, *self.state[: rule.states], self.output
        return zip(*(tensor.split(size) for tensor in tensors), strict=True)


def _step(op: Any, rule: _Rule, partition: _Partition) -> None:
    preview, commit = (
        functools.partial(getattr(op, f"reflow_{rule.name}_update_{each}_halfgrad"), _ID, 1)
        for each in ("params", "state")
    )

    def works() -> Iterator[Any]:
        for index, bucket in enumerate(partition.pieces(rule, _BUCKET)):
            work = op.ReadyWork(partition.weights, partition.stream, _CHUNK)
            where = {"ready_work": work, "destination_offset": index * _BUCKET}
            preview(*rule.numbers, *bucket, _LOSS_SCALE, **where)
            yield work

    if partition.is_on_gpu:
        queue = works()
        next(queue).run(lambda: next(queue, None))
    else:
        for bucket in partition.pieces(rule, _BUCKET):
            preview(*rule.numbers, *bucket, _LOSS_SCALE)
    for *operands, _ in partition.pieces(rule, _SLICE):
        commit(*rule.numbers, *operands, _LOSS_SCALE)
    if partition.stream is not None:
        partition.stream.synchronize()


def _is_right(rule: _Rule, partition: _Partition, op: Any) -> bool:
    """From a state of zero, both rules move a weight by the learning rate, and decay it."""
    partition.reset()
    before = partition.master[_CHECKED].double()
    _step(op, rule, partition)
    expected = before - _LR * (_DECAY * before + partition.grads[_CHECKED].sign())
    master, weights = partition.master[_CHECKED], partition.weights[_CHECKED].cpu()
    is_close = torch.allclose(master.double(), expected, rtol=0, atol=_LR / 1000)
    return is_close and torch.equal(weights, master.to(weights.dtype))


def _compare(
    work: str, host: Host, rule: _Rule, partition: _Partition, ops: dict[str, Any]
) -> Outcomes:
    def sample(op: Any) -> Samples:
        return Samples(host.seconds_in_a_loop(lambda: _step(op, rule, partition)))

    is_right = functools.partial(_is_right, rule, partition)
    verified, notes = _harness.verify(work, ops.items(), is_right, "took a wrong step")
    yield from notes
    yield _harness.compare(work, verified, sample, alternates=True)


def _run(settings: Settings, title: str, device: torch.device) -> Outcomes:
    dtypes = [each for each in settings.dtypes if each != "float32"]
    if not dtypes:
        return
    notes: list[str] = []
    builds = {
        rule: _peers.required_modules(settings, f"reflow_cpu_{rule.name}", notes) for rule in _RULES
    }
    builds = {rule: ops for rule, ops in builds.items() if ops}
    for shapes, dtype in itertools.product(
        settings.cpu_workloads.values(), dtypes if builds else []
    ):
        size = sum(torch.Size(shape).numel() for shape in shapes)
        partition = _Partition(size, getattr(torch, dtype), device)
        for (rule, ops), threads in itertools.product(builds.items(), settings.threads):
            settings.show_progress(work := f"{title} {rule.title} {threads} threads {dtype}")
            for op in ops.values():
                getattr(op, f"reflow_create_{rule.name}")(_ID, num_threads=threads)
            with Host(threads, settings.repeats) as host:
                yield from _compare(work, host, rule, partition, ops)
                yield host.description
    yield from notes


def reflow(settings: Settings) -> Outcomes:
    return _run(settings, "Reflow", settings.gpu.device)


def cpu_reflow(settings: Settings) -> Outcomes:
    return _run(settings, "CPU Reflow", Host.device)

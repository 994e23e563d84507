"""The launches of one update on one device."""

import functools

import torch

from opkiln import _cpu, _devices, _native
from opkiln._core import structs
from opkiln._multi_tensor import errors, rules, variants
from opkiln._multi_tensor.update import PARAM, StepOptions, Update
from opkiln._placement import Placement

SHARED_FAMILY = "multi_tensor"


@functools.lru_cache(maxsize=16)  # DeepSpeed's classes call once for every tensor.
def _pack_step(
    lr: float,
    number: int,
    grad_factor: float,
    max_grad_norm: float | None,
    seed: int | None,
    *addresses: int,
) -> bytes:
    pointers = dict(
        zip(("device_lr", "grad_scale", "skip", "grad_squares"), addresses, strict=True)
    )
    return structs.pack(
        "StepOptions",
        lr=lr,
        grad_factor=grad_factor,
        max_grad_norm=max_grad_norm or 0.0,
        step_count=number,
        seed=seed or 0,
        **pointers,
    )


def _queue_of_host(update: Update) -> _native.Queue:
    if update.backlog is not None:
        return _native.Queue.of_backlog(update.backlog)
    return _native.Queue.of_cpu(torch.get_num_threads())


class Job:
    """One update's launches on one device.

    No tensor of the user's changes until `run`, which only a failing driver can interrupt.
    """

    def __init__(self, update: Update, place: Placement | None, param: torch.Tensor) -> None:
        """`param` is any parameter on that device, to allocate beside."""
        self.update, self.place, self._param = update, place, param
        self.device: _cpu.Cpu | _devices.Device
        if place is None:
            self.device, self.queue = _cpu.BEST, _queue_of_host(update)
        else:
            self.device, self.queue = place.device, _native.Queue.of_stream(place.stream)
        self.batches: list[tuple[_native.Batch, _native.Kernel | None, _native.Kernel]] = []
        self.totals: torch.Tensor | None = None
        self._held: list[torch.Tensor] = []  # What the launches point to, until they are queued.

    def add(self, update: Update, batch: _native.Batch) -> None:
        """Adds a batch, and looks up its kernels. `update` holds some of this job's rows."""
        rule, kernel = update.rule, self.device.kernel
        names = variants.kernel_names(rule, batch.dtypes, update.step.rounding_seed is not None)
        if names is None:
            errors.check_row(update, batch.first_row)
            raise AssertionError(f"no kernel for {batch.dtypes}, and no reason")
        measuring = None if names[0] is None else kernel(rule.family, names[0])
        self.batches.append((batch, measuring, kernel(rule.family, names[1])))

    def new_floats(self, count: int) -> torch.Tensor:
        self._held.append(self._param.new_empty(count, dtype=torch.float32))
        return self._held[-1]

    def _address_of(self, name: str, scalar: torch.Tensor | None) -> int:
        if scalar is None:
            return 0
        if scalar.numel() != 1:
            raise ValueError(f"{name} must have one element, not {scalar.numel()}.")
        if not errors.is_scalar_beside(self._param, scalar):
            scalar = self.new_floats(1).copy_(scalar.detach().resolve_neg().reshape(1))
        self._held.append(scalar)
        return scalar.data_ptr()

    def pack(
        self, step: StepOptions, grad_squares: torch.Tensor | None = None
    ) -> tuple[bytes, int]:
        """Returns the kernels' StepOptions, and the address of the flag that skips the step."""
        lr, device_lr = step.lr, 0
        if isinstance(lr, torch.Tensor) and self.update.placement(lr) is not None:
            device_lr, lr = self._address_of("lr", lr), 0.0
        skip = self._address_of("found_inf", step.skip)
        lr = rules.as_float("lr", lr)
        numbers = lr, step.number, step.grad_factor, step.max_grad_norm, step.rounding_seed
        scale = self._address_of("grad_scale", step.grad_scale)
        squares = self._address_of("the norm", grad_squares)
        return _pack_step(*numbers, device_lr, scale, skip, squares), skip

    def prepare(self, grad_squares: torch.Tensor | None) -> None:
        update = self.update
        step_options, self._skip = self.pack(update.step, grad_squares)
        self._options = step_options + update.options
        if update.step_counts is not None:
            self._counting = self.device.kernel(SHARED_FAMILY, "advance_step_counts")
        if update.rule.measuring_kernel is not None:
            self._adding = self.device.kernel(SHARED_FAMILY, "add_partials")
            parameters = (
                max(update.origins)[0] + 1 if update.origins else len(update.columns[PARAM])
            )
            self.totals = self.new_floats(parameters * _native.FLOATS_IN_TOTALS)
            # The batches follow one another, so they can share one buffer of partial sums.
            most = max(batch.partials_to_measure(self.queue) for batch, _, _ in self.batches)
            self._partials = self.new_floats(most).data_ptr()

    def run(self) -> None:
        queue, options = self.queue, self._options
        totals = 0 if self.totals is None else self.totals.data_ptr()
        for batch, measuring, _ in self.batches:
            if self.update.step_counts is not None:
                batch.advance_step_counts(queue, self._counting, self._skip)
            if measuring is not None:
                batch.measure(queue, measuring, self._adding, options, self._partials, totals)
        if self.totals is not None and self.update.sharding is not None:
            self.update.sharding.add_up(self.totals)
        for batch, _, updating in self.batches:
            batch.update(queue, updating, options, totals)

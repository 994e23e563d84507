"""One update rule applied to a list of parameters."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch

from opkiln import _native, _placement

Number = float | torch.Tensor
PARAM, GRAD, FIRST_STATE = range(3)  # The order of every kernel's operands.


class Rule(NamedTuple):
    """An optimizer's kernels and state. A kernel's full name is its stem here, plus dtypes."""

    family: str
    kernel: str
    state: tuple[str, ...]
    measuring_kernel: str | None = None  # A first pass, which leaves sums for each parameter.
    # A float32 parameter with float32 state may also have a gradient in one of `master_grads`, and
    # the kernel may write a copy of that parameter in one of `copies`.
    master_grads: tuple[str, ...] = ()
    copies: tuple[str, ...] = ()
    # Unless this is zero, the state is 8-bit codes, and then two scales for each such group.
    group_size: int = 0
    is_preview: bool = False  # Whether it writes only the copy.

    def writes(self, column: int) -> bool:
        return column == FIRST_STATE + len(self.state) if self.is_preview else column != GRAD

    def holds_scales(self, column: int) -> bool:
        return bool(self.group_size) and column == FIRST_STATE + len(self.state) - 1

    def shape_of_scales(self, elements: int) -> tuple[int, int]:
        return -(-elements // self.group_size), 2


class StepOptions(NamedTuple):
    """The options that every rule takes. Kernels read the one-element tensors when they run."""

    lr: Number
    number: int = 1  # The step, counted from 1, for an update that has no step counts.
    grad_factor: float = 1.0
    grad_scale: torch.Tensor | None = None  # The gradients are divided by this loss scale.
    skip: torch.Tensor | None = None  # The step is skipped unless this holds zero.
    max_grad_norm: float | None = None  # The limit spans all updates that run together.
    rounding_seed: int | None = None  # Given one, bfloat16 results are rounded stochastically.


class Sharding(Protocol):
    """How other ranks hold the rest of some parameters. Equal ones can share a collective."""

    def add_up(self, sums: torch.Tensor) -> None: ...


class Update(NamedTuple):
    """A table of tensors to update: a row for each parameter, and a column for each operand."""

    rule: Rule
    options: bytes  # The rule's hyperparameters, packed by `rules`.
    step: StepOptions
    # Parameters, gradients, the rule's state and perhaps copies: in each, a tensor for every row.
    columns: Sequence[list[torch.Tensor]]
    step_counts: list[torch.Tensor] | None = None  # Advanced by one before the update reads them.
    name_parameter: Callable[[int], str] = "parameter {}".format  # Names a row in errors.
    # A row's origin is its parameter's position in the group, and the index in that parameter of
    # the row's first element. Only random bits and per-parameter sums use it. None means (row, 0).
    origins: Sequence[tuple[int, int]] | None = None
    sharding: Sharding | None = None
    host_only: bool = False
    marks_parameters: bool = True  # Whether their version counters advance, as the state's do.
    # If there is one, the host's launches only join it. The caller runs it, and until then keeps
    # the tensors alive. They must be contiguous and not lazy, as no copy would last that long.
    backlog: _native.Backlog | None = None

    def placement(self, tensor: torch.Tensor) -> _placement.Placement | None:
        return None if self.host_only and tensor.is_cpu else _placement.placement(tensor)

    def all_columns(self) -> list[list[torch.Tensor]]:
        return [*self.columns] if self.step_counts is None else [*self.columns, self.step_counts]

    def name(self, column: int, row: int) -> str:
        """Names a tensor for an error message. `column` is an index into `all_columns`."""
        parameter = self.name_parameter(row)
        if column == PARAM:
            return parameter
        names = [*("", "grad", *self.rule.state, "the copy")[: len(self.columns)], "step"]
        return f"{names[column]} of {parameter}"

    def of_rows(self, rows: Sequence[int]) -> "Update":
        return self._replace(
            columns=[[column[row] for row in rows] for column in self.columns],
            step_counts=self.step_counts and [self.step_counts[row] for row in rows],
            name_parameter=lambda row: self.name_parameter(rows[row]),
            origins=[self.origins[row] if self.origins else (row, 0) for row in rows],
        )

"""What the logits are scored against, and its checks."""

from typing import Any, NamedTuple

import torch

from opkiln._core import checks, scalars
from opkiln._core.dtypes import DTYPES

REDUCTIONS = "mean", "sum", "none"
_INDICES = torch.int64, torch.int32, torch.uint8
_MOST_CLASSES = 2**31 - 1

# The ops' schemas have these arguments, in this order.
SCHEMA = (
    "Tensor target, Tensor? weight, int ignore_index, float label_smoothing, float softcap, "
    "float z_loss"
)


class Objective(NamedTuple):
    """Its tensors are specs while a call is planned."""

    target: Any  # For each row, a class in int64 or the classes' probabilities.
    weight: Any
    ignore_index: int
    label_smoothing: float
    softcap: float  # Zero stands for none.
    z_loss: float

    @property
    def has_probabilities(self) -> bool:
        return self.target.dtype in DTYPES

    def check_rows(self, rows: int, classes: int) -> None:
        """A traced call skips the other checks, and a saved tensor may have shrunk since them."""
        check_tensors(self.target, self.weight, (rows,), (rows, classes), classes)
        checks.check("target", self.target, (torch.int64, *DTYPES))


def check_tensors(
    target: Any, weight: Any, of_indices: tuple[int, ...], of_logits: tuple[int, ...], classes: int
) -> None:
    """Takes the shapes that `target` has with class indices, and with probabilities."""
    if not 0 < classes <= _MOST_CLASSES:
        raise ValueError(f"There must be from 1 to 2^31 - 1 classes, not {classes}.")
    checks.check("target", target, (*_INDICES, *DTYPES))
    if target.shape != (of_logits if target.dtype in DTYPES else of_indices):
        raise ValueError(
            f"target must be class indices of the shape {tuple(of_indices)}, or float "
            f"probabilities of the shape {tuple(of_logits)}, not {target.dtype} of "
            f"{tuple(target.shape)}."
        )
    checks.check_shape("weight", weight, (classes,), "with a value for each class")


def checked_options(
    ignore_index: int, label_smoothing: float, softcap: float | None, z_loss: float
) -> tuple[int, float, float, float]:
    """Returns them as the fields of an `Objective`."""
    label_smoothing = scalars.real("label_smoothing", label_smoothing)
    softcap = 0.0 if softcap is None else scalars.real("softcap", softcap)
    z_loss = scalars.real("z_loss", z_loss)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing}.")
    if not (softcap == 0 or 1e-30 < softcap < 1e30):
        raise ValueError(f"softcap must be a finite positive number or None, not {softcap}.")
    if not 0 <= z_loss < 1e30:
        raise ValueError(f"z_loss must be a finite number that is not negative, not {z_loss}.")
    return scalars.integer("ignore_index", ignore_index), label_smoothing, softcap, z_loss


def check_range(target: torch.Tensor, ignore_index: int, classes: int) -> None:
    """Takes class indices that the host can read without waiting."""
    if len(strays := target[(target != ignore_index) & ((target < 0) | (target >= classes))]):
        raise IndexError(
            f"target has the class {int(strays[0])}, which is neither from 0 to {classes - 1} nor "
            f"the ignore_index of {ignore_index}."
        )

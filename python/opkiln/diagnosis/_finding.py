"""A conclusion of the report, and the commands that several conclusions end in."""

import dataclasses
from collections.abc import Iterable

from opkiln.diagnosis._facts import VISIBILITY, Facts
from opkiln.diagnosis._system import Gpu

_TORCH_BACKENDS = {"rocm": "rocm7.2", "cuda": "auto", "cpu": "cpu"}


@dataclasses.dataclass
class Finding:
    code: str  # Stays the same from release to release, for scripts.
    needs_fixing: bool
    text: str
    commands: list[str]


def install_torch(vendor: str) -> list[str]:
    """uv knows where each build of torch is kept, and installs into pip's environments too."""
    backend = _TORCH_BACKENDS[vendor]
    return [
        "python -m pip install uv",
        f"python -m uv pip install --reinstall-package torch torch --torch-backend={backend}",
    ]


def show_only(facts: Facts, gpus: Iterable[Gpu]) -> list[str]:
    """The other variables choose among what this one leaves, so together they could leave none."""
    others = [name for name in VISIBILITY[1:] if name in facts.variables]
    indices = ",".join(str(gpu.rocr_index) for gpu in gpus)
    return [f"unset {' '.join(others)}"] * bool(others) + [f"export ROCR_VISIBLE_DEVICES={indices}"]

"""Runs each family on each device in a process of its own. This process never imports torch."""

import dataclasses
import pkgutil
import queue
import threading
import time
from collections.abc import Iterator, Mapping

from opkiln import _catalog, _child
from opkiln.diagnosis._privacy import anonymous
from opkiln.selftest import _families


@dataclasses.dataclass
class Row:
    family: str
    device: str
    seconds: float
    # Each check's worst error as a share of its tolerance, or None if that is not finite.
    errors: dict[str, float | None]
    failure: str | None  # None, if it passed.


def families() -> list[str]:
    """Returns the modules of `_families`: those in the catalog in its order, then the rest."""
    modules = pkgutil.iter_modules(_families.__path__)
    found = sorted(each.name for each in modules if not each.name.startswith("_"))
    return list(dict.fromkeys([*(op.family for op in _catalog.OPS if op.family in found), *found]))


def _run_one(family: str, label: str, device: str, seconds: float) -> Row:
    start = time.monotonic()
    told, failure = _child.run("opkiln.selftest._check:run_family", family, device, seconds=seconds)
    errors = told.get("errors", {})
    wrong = [name for name, error in errors.items() if error is None or error > 1]
    if failure:
        failure = anonymous(failure)
    elif wrong or not errors:
        failure = f"{len(wrong)} of {len(errors)} checks are wrong: {'; '.join(wrong[:2])}"
    return Row(family, label, round(time.monotonic() - start, 1), errors, failure)


def run(devices: Mapping[str, str], seconds: float) -> Iterator[Row]:
    """`devices` has torch's name for each label. Rows come as they finish.

    One device runs one family at a time, as a fault can reset the whole GPU.
    """
    names = families()
    finished: queue.Queue[Row | OSError] = queue.Queue()

    def run_device(label: str) -> None:
        try:
            for family in names:
                finished.put(_run_one(family, label, devices[label], seconds))
        except OSError as error:
            finished.put(error)

    for label in devices:
        threading.Thread(target=run_device, args=[label], daemon=True).start()
    try:
        for _ in range(len(devices) * len(names)):
            if isinstance(row := finished.get(), OSError):
                raise row
            yield row
    finally:
        _child.kill_all()

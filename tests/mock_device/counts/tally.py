"""Adds up a kernel's executions, and writes them as a report."""

import collections
import re

from tests.mock_device import code_object
from tests.mock_device.counts import occupancy
from tests.mock_device.interpreter import Execution, native
from tests.mock_device.machine import Launch

_MULTIPLY_ADDS_IN_A_PRODUCT = 16**3
_MNEMONICS_SHOWN = 12


class Tally:
    def __init__(self, first: Launch) -> None:
        self.first = first
        self.totals: collections.Counter[str] = collections.Counter()
        self.classes: collections.Counter[str] = collections.Counter()
        self.mnemonics: collections.Counter[str] = collections.Counter()

    def add(self, execution: Execution) -> None:
        counts = execution.counts
        self.classes.update(dict(zip(native.CLASSES, counts.by_class, strict=True)))
        self.totals.update({name: getattr(counts, name) for name in native.TOTALS}, launches=1)
        for instruction, times in execution.executed():
            self.mnemonics[re.sub("_e(32|64)$", "", instruction.mnemonic)] += times

    @property
    def products(self) -> float:
        return self.totals["multiply_adds"] / _MULTIPLY_ADDS_IN_A_PRODUCT

    def report(self, workload: str, products_without_matrix_cores: int = 0) -> str:
        launch, totals = self.first, self.totals
        kernel = code_object.parse(launch.image).kernels[launch.kernel]
        waves, limit = occupancy.waves_per_simd(launch.architecture, kernel, launch.threads)
        facts = {
            "Workload": workload,
            "Launches": f"{totals['launches']:,}, with {totals['waves']:,} waves in all",
            "Registers": f"{kernel.vgprs} VGPRs, {kernel.sgprs} SGPRs",
            "Scratch": f"{kernel.scratch_bytes:,} bytes a lane",
            "LDS": f"{kernel.shared_bytes:,} bytes for a block of {launch.threads} threads",
            "Waves per SIMD": f"{waves}, limited by {limit}",
            "Global memory": (
                f"{totals['bytes_loaded']:,} bytes loaded, {totals['bytes_stored']:,} stored"
            ),
        }
        if kernel.agprs:
            facts["Registers"] += f"; {kernel.agprs} of the VGPRs are AGPRs"
        if trips := totals["round_trips"]:
            facts["Round trips"] = (
                f"{trips / totals['waves']:.1f} a wave, "
                f"{totals['overlapped_trips'] / trips:.0%} overlapped with matrix instructions"
            )
            facts["Loads in flight"] = f"{totals['bytes_in_flight'] / trips:.0f} bytes a lane"
        lines = [f"{name:16}{value}" for name, value in facts.items()]
        table = self._table(self.products or products_without_matrix_cores)
        return "\n".join([f"{launch.kernel} on {launch.architecture}", "", *lines, "", *table])

    def _table(self, products: float) -> list[str]:
        # A wave's instruction is one in each of its lanes.
        moved = (self.totals["bytes_loaded"] + self.totals["bytes_stored"]) / self.first.wave_size
        units = {"per wave": self.totals["waves"], "per product": products, "per byte": moved}
        units = {name: amount for name, amount in units.items() if amount}

        def row(label: str, count: int) -> str:
            return f"{label:32}" + "".join(f"{count / each:13,.2f}" for each in units.values())

        return [
            f"{'Instructions':32}" + "".join(f"{name:>13}" for name in units),
            *(row(name, count) for name, count in self.classes.items() if count),
            row("all", self.classes.total()),
            "",
            "The most frequent",
            *(row(*each) for each in self.mnemonics.most_common(_MNEMONICS_SHOWN)),
        ]

"""The manual's short tables of the benchmarks that have hundreds of rows."""

import re
from collections.abc import Sequence

from opkiln.bench._results import Comparison, Results


def _table(head: list[str], rows: list[list[str]]) -> str:
    rule = "|---|" + "--:|" * (len(head) - 1)
    first, *others = (f"| {' | '.join(cells)} |" for cells in [head, *rows])
    return "\n".join([first, rule, *others, ""])


def _cell(comparison: Comparison) -> str:
    ours, peer = comparison.timings[0], comparison.best_peer
    share = f"{comparison.limit / ours.replayed:.1%}"
    if peer.replayed < comparison.limit / 2:  # It cannot have moved the bytes.
        return share
    return f"{share}, {peer.in_a_loop / ours.in_a_loop:.2f}x"


def by_width(*results: Results) -> str:
    """For each op and width, opkiln's share of the limit and its speed over the best peer's."""
    ops = {}
    for comparison in (each for saved in results for each in saved.comparisons if each.limit):
        op, width = re.fullmatch(r"(.*) \d+x(\d+) \w+", comparison.work).groups()
        ops.setdefault(op, {})[int(width)] = _cell(comparison)
    widths = sorted(next(iter(ops.values())))
    rows = [[op, *(cells[width] for width in widths)] for op, cells in ops.items()]
    return _table(["Op", *map(str, widths)], rows)


def times(comparisons: Sequence[Comparison], field: str, unit: str) -> str:
    """One column for each contender."""
    scale = {"Milliseconds": 1, "Microseconds": 1e3}[unit]
    works = {
        each.work: {t.contender: f"{getattr(t, field) * scale:,.1f}" for t in each.timings}
        for each in comparisons
    }
    names = list(dict.fromkeys(name for row in works.values() for name in row))
    rows = [[work, *(row.get(name, "-") for name in names)] for work, row in works.items()]
    return _table([unit, *names], rows)

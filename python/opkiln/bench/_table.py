"""The results as a table that reads well in a terminal, and is Markdown too."""

from opkiln.bench._results import Comparison, Results

_COLUMNS = {
    "Work": "<31",
    "Contender": "<20",
    "ms": ">7",
    "Of limit": ">8",
    "Vs best peer": ">12",
    "Idle ms": ">7",
}


def _line(*cells: str) -> str:
    return f"| {' | '.join(map(format, cells, _COLUMNS.values()))} |"


def header(results: Results) -> str:
    rules = [
        "-" * (int(spec[1:]) - 1) + (":" if spec[0] == ">" else "-") for spec in _COLUMNS.values()
    ]
    return "\n".join(["; ".join(results.machine), "", _line(*_COLUMNS), _line(*rules)])


def rows(comparison: Comparison) -> str:
    limit, peer = comparison.limit, comparison.best_peer
    return "\n".join(
        _line(
            comparison.work,
            timing.contender,
            f"{timing.in_a_loop:.2f}",
            f"{limit / timing.in_a_loop:.1%}" if limit else "-",
            f"{peer.in_a_loop / timing.in_a_loop:.2f}x" if peer else "-",
            f"{timing.from_idle:.2f}" if timing.from_idle else "-",
        )
        for timing in comparison.timings
    )


def footer(results: Results) -> str:
    return "".join(f"\n- {note}" for note in results.notes)


def whole(results: Results) -> str:
    return "\n".join([header(results), *map(rows, results.comparisons), footer(results)])

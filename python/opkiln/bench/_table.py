"""The results as tables that read well in a terminal, and are Markdown too."""

from opkiln.bench._results import Comparison, Results, Timing

_STEP_COLUMNS = {
    "Work": "<31",
    "Contender": "<20",
    "ms": ">7",
    "Of limit": ">8",
    "Vs best peer": ">12",
    "Idle ms": ">7",
}
# These columns are for calls that take well under a millisecond.
_CALL_COLUMNS = {
    "Work": "<39",
    "Contender": "<19",
    "us": ">7",
    "Of limit": ">8",
    "Vs best peer": ">12",
    "Host us": ">7",
}


def _columns(comparison: Comparison) -> dict[str, str]:
    return _STEP_COLUMNS if comparison.timings[0].on_host is None else _CALL_COLUMNS


def _line(columns: dict[str, str], *cells: str) -> str:
    return f"| {' | '.join(map(format, cells, columns.values()))} |"


def _head(columns: dict[str, str]) -> list[str]:
    rules = ["-" * (int(s[1:]) - 1) + (":" if s[0] == ">" else "-") for s in columns.values()]
    return ["", _line(columns, *columns), _line(columns, *rules)]


def _cells(comparison: Comparison, timing: Timing) -> list[str]:
    limit, peer = comparison.limit, comparison.best_peer
    if timing.on_host is None:
        time, last = (
            f"{timing.in_a_loop:.2f}",
            f"{timing.from_idle:.2f}" if timing.from_idle else "-",
        )
    else:
        time, last = f"{timing.in_a_loop * 1e3:.1f}", f"{timing.on_host * 1e3:.1f}"
    share = f"{limit / (timing.replayed or timing.in_a_loop):.1%}" if limit else "-"
    ratio = f"{peer.in_a_loop / timing.in_a_loop:.2f}x" if peer else "-"
    return [comparison.work, timing.contender, time, share, ratio, last]


def header(results: Results) -> str:
    return "; ".join(results.machine)


def rows(results: Results, index: int) -> str:
    """Returns one comparison, under a new heading if the one before had other columns."""
    comparison = results.comparisons[index]
    columns = _columns(comparison)
    goes_on = index > 0 and _columns(results.comparisons[index - 1]) is columns
    lines = [_line(columns, *_cells(comparison, timing)) for timing in comparison.timings]
    return "\n".join(lines if goes_on else _head(columns) + lines)


def footer(results: Results) -> str:
    return "".join(f"\n- {note}" for note in results.notes)


def whole(results: Results) -> str:
    tables = (rows(results, index) for index in range(len(results.comparisons)))
    return "\n".join([header(results), *tables, footer(results)])

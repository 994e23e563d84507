"""The results as tables that read well in a terminal, and are Markdown too."""

from opkiln.bench._results import Comparison, Results, Timing


def _cells(comparison: Comparison, timing: Timing) -> dict[str, str]:
    """Returns a row by the names of its columns, which are the same throughout a comparison."""
    ours, limit, peer = comparison.timings[0], comparison.limit, comparison.best_peer
    unit, scale, digits = ("us", 1e3, 1) if ours.is_short else ("ms", 1, 2)

    def time(milliseconds: float | None) -> str:
        return f"{milliseconds * scale:.{digits}f}" if milliseconds else "-"

    cells = {"Work": comparison.work, "Contender": timing.contender, unit: time(timing.in_a_loop)}
    if comparison.floor:
        cells["Over floor"] = f"{timing.in_a_loop / comparison.floor.in_a_loop:.2f}x"
    else:
        cells["Of limit"] = f"{limit / (timing.replayed or timing.in_a_loop):.1%}" if limit else "-"
    is_compared = timing is not comparison.floor
    cells["Vs best peer"] = (
        f"{peer.in_a_loop / timing.in_a_loop:.2f}x" if peer and is_compared else "-"
    )
    for name, field in (("Idle", "from_idle"), ("Host", "on_host"), ("GPU", "on_gpu")):
        if any(getattr(each, field) for each in comparison.timings):
            cells[f"{name} {unit}"] = time(getattr(timing, field))
    return cells


def _columns(comparison: Comparison) -> dict[str, str]:
    """Returns the format of each column."""
    ours = comparison.timings[0]
    numbers = {name: f">{max(len(name), 7)}" for name in _cells(comparison, ours)}
    return numbers | {"Work": "<43" if ours.is_short else "<31", "Contender": "<20"}


def _line(columns: dict[str, str], *cells: str) -> str:
    return f"| {' | '.join(map(format, cells, columns.values()))} |"


def _head(columns: dict[str, str]) -> list[str]:
    rules = ["-" * (int(s[1:]) - 1) + (":" if s[0] == ">" else "-") for s in columns.values()]
    return ["", _line(columns, *columns), _line(columns, *rules)]


def header(results: Results) -> str:
    return "; ".join(results.machine)


def rows(results: Results, index: int) -> str:
    """Returns one comparison, under a new heading if the one before had other columns."""
    comparison = results.comparisons[index]
    columns = _columns(comparison)
    goes_on = index > 0 and _columns(results.comparisons[index - 1]) == columns
    timings = filter(None, [*comparison.timings, comparison.floor])
    lines = [_line(columns, *_cells(comparison, timing).values()) for timing in timings]
    return "\n".join(lines if goes_on else _head(columns) + lines)


def footer(results: Results) -> str:
    return "".join(f"\n- {note}" for note in results.notes)


def whole(results: Results) -> str:
    tables = (rows(results, index) for index in range(len(results.comparisons)))
    return "\n".join([header(results), *tables, footer(results)])

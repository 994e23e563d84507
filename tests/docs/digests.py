"""The short tables of docs/benchmarks.md, made from the saved results of `opkiln bench`."""

import re
from collections.abc import Sequence

from opkiln.bench._results import Comparison, Results, Timing


def _table(head: list[str], rows: list[list[str]]) -> str:
    rule = "|---|" + "--:|" * (len(head) - 1)
    first, *others = (f"| {' | '.join(cells)} |" for cells in [head, *rows])
    return "\n".join([first, rule, *others, ""])


def _cell(comparison: Comparison) -> str:
    ours, peer = comparison.timings[0], comparison.best_peer
    share = f"{comparison.limit / ours.replayed:.1%}"
    return f"{share}, {peer.in_a_loop / ours.in_a_loop:.2f}x" if peer else share


def by_width(comparisons: Sequence[Comparison]) -> str:
    """For each op and width, opkiln's share of the limit and its speed over the best peer's."""
    ops = {}
    for comparison in (each for each in comparisons if each.limit):
        op, width = re.fullmatch(r"(.*) \d+x(\d+) \w+", comparison.work).groups()
        ops.setdefault(op, {})[int(width)] = _cell(comparison)
    widths = sorted(next(iter(ops.values())))
    rows = [[op, *(cells[width] for width in widths)] for op, cells in ops.items()]
    return _table(["Op", *map(str, widths)], rows)


def by_shape(comparisons: Sequence[Comparison]) -> str:
    """One row for each op and shape, with the figures of `by_width` and the fastest peer."""
    rows = [
        [each.work, _cell(each), each.best_peer.contender if each.best_peer else "-"]
        for each in comparisons
    ]
    return _table(["Op", "Of limit, speedup", "Fastest peer"], rows)


def steps(comparisons: Sequence[Comparison]) -> str:
    """Optimizer steps: each contender's time, then opkiln's share of the limit and its speedup."""
    names = ["opkiln.optim", "DeepSpeed on opkiln", "DeepSpeed", "torch"]
    has_limit = all(each.limit for each in comparisons)
    rows = []
    for each in comparisons:
        ours, peer = each.timings[0].in_a_loop, each.best_peer
        # Each comparison has at most one of torch's variants, such as "torch fused".
        by_name = {re.sub("^torch .*", "torch", t.contender): t.in_a_loop for t in each.timings}
        assert len(by_name) == len(each.timings)
        assert by_name.keys() <= set(names)
        cells = [f"{by_name[name]:.2f}" if name in by_name else "-" for name in names]
        share = [f"{each.limit / ours:.1%}"] if has_limit else []
        rows.append([each.work, *cells, *share, f"{peer.in_a_loop / ours:.2f}x" if peer else "-"])
    return _table(["Milliseconds", *names, *["Of limit"] * has_limit, "Speedup"], rows)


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


def generation(comparison: Comparison, tokens: int) -> str:
    slowest = max(each.in_a_loop for each in comparison.timings)
    rows = [
        [
            each.contender,
            *(f"{it:,.0f}" for it in (each.in_a_loop, each.on_gpu, tokens / each.in_a_loop * 1e3)),
            f"{slowest / each.in_a_loop:.2f}x",
        ]
        for each in comparison.timings
    ]
    return _table(["", "Milliseconds", "On the GPU", "New tokens a second", "Speedup"], rows)


def rates(results: Results, kinds: str) -> str:
    """The TFLOP/s that the notes hold, for the kinds of attention that the pattern matches."""
    pattern = rf"((?:{kinds}).*), TFLOP/s on the GPU: (.*)\."
    found = [match.groups() for note in results.notes if (match := re.fullmatch(pattern, note))]
    works = {work: dict(x.rsplit(" ", 1) for x in listed.split(", ")) for work, listed in found}
    names = list(next(iter(works.values())))
    rows = []
    for work, cells in works.items():
        ours, *peers = map(int, cells.values())
        rows.append([work, *(cells.get(name, "-") for name in names), f"{ours / max(peers):.2f}x"])
    return _table(["TFLOP/s on the GPU", *names, "Speedup"], rows)


def shares_of_causal(results: Results) -> str:
    pattern = r"(.*): (\d+%) of the causal rate, and (\d+%) with backward, .*"
    rows = [[*match.groups()] for note in results.notes if (match := re.fullmatch(pattern, note))]
    return _table(["Of the causal rate", "Forward", "With backward"], rows)


def shares_of_limit(comparisons: Sequence[Comparison]) -> str:
    """One row for each contender, from its replayed time."""
    rows = [
        [timing.contender, *(f"{x.limit / x.timings[at].replayed:.1%}" for x in comparisons)]
        for at, timing in enumerate(comparisons[0].timings)
    ]
    return _table(["Of limit", *(each.work for each in comparisons)], rows)


def race(comparisons: Sequence[Comparison], unit: str, *, in_parts: bool = False) -> str:
    """Each contender's time, the floor if there is one, and opkiln's speedup.

    With `in_parts`, the host's time and the GPU's follow each time, in brackets.
    """
    scale, digits = {"Milliseconds": (1, 2), "Microseconds": (1e3, 1)}[unit]

    def time(milliseconds: float | None) -> str:
        return f"{milliseconds * scale:,.{digits}f}" if milliseconds else "-"

    def cell(timing: Timing) -> str:
        parts = f" ({time(timing.on_host)}, {time(timing.on_gpu)})" if in_parts else ""
        return time(timing.in_a_loop) + parts

    names = list(dict.fromkeys(t.contender for each in comparisons for t in each.timings))
    has_floor = all(each.floor for each in comparisons)
    rows = []
    for each in comparisons:
        ours, peer, floor = each.timings[0].in_a_loop, each.best_peer, each.floor
        cells = {timing.contender: cell(timing) for timing in each.timings}
        floors = [time(floor.in_a_loop), f"{ours / floor.in_a_loop:.2f}x"] if has_floor else []
        speedup = f"{peer.in_a_loop / ours:.2f}x" if peer else "-"
        rows.append([each.work, *(cells.get(name, "-") for name in names), *floors, speedup])
    return _table([unit, *names, *["Floor", "Over floor"] * has_floor, "Speedup"], rows)


def _memory(results: Results) -> str:
    pattern = r"(.*), (?:peak (GiB) with .*|(MiB) beyond the inputs): (.*)\."
    found = [match.groups() for note in results.notes if (match := re.fullmatch(pattern, note))]
    names, rows = ["opkiln", "transformers", "torch", "torch.compile", "Liger"], []
    for work, in_gib, in_mib, listed in found:
        cells = dict(each.replace(".ops", "").split() for each in listed.split(", "))
        rows.append([f"{work}, {in_gib or in_mib}", *(cells.get(name, "-") for name in names)])
    return _table(["Peak memory", *names], rows)


def _shares(comparison: Comparison) -> list[str]:
    ours, peer = comparison.timings[0], comparison.best_peer
    shares = (f"{comparison.limit / (t.replayed or t.in_a_loop):.1%}" for t in comparison.timings)
    speedups = peer.in_a_loop / ours.in_a_loop, peer.on_gpu / ours.on_gpu
    return [comparison.work, *shares, *(f"{each:.2f}x" for each in speedups)]


def training(results: Results) -> list[str]:
    """The tables of a training step and of its ops."""
    steps, linear, losses, rotations, (adam,) = (
        [each for each in results.comparisons if each.work.startswith(start)]
        for start in ("Llama", "linear", "cross-entropy", "RoPE", "8-bit")
    )
    of_adam = [
        [t.contender, f"{t.in_a_loop:.2f}", f"{adam.limit / t.in_a_loop:.1%}"] for t in adam.timings
    ]
    return [
        race(steps, "Milliseconds"),
        race(linear, "Milliseconds"),
        _memory(results),
        _table(
            ["Of limit", *(t.contender for t in losses[0].timings), "Speedup", "On the GPU"],
            [*map(_shares, losses + rotations)],
        ),
        _table([adam.work, "Milliseconds", "Of limit"], of_adam),
    ]

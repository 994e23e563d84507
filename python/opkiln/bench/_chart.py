"""The results as a chart: for each piece of work, opkiln's speed over that of the best peer."""

import importlib.util
import io
import os
import textwrap
from pathlib import Path

from opkiln import _requirements
from opkiln.bench._results import BenchmarkError, Results, Timing

FORMATS = (".svg", ".png", ".pdf")
# With these settings an SVG's text stays text, and the same results give the same file.
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "opkiln",
    "text.parse_math": False,
    "font.size": 9,
}


def check(path: Path) -> None:
    """Raises if no chart could be written, before the benchmarks spend minutes."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise BenchmarkError(f"--chart cannot be written to {path}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise BenchmarkError(f"--chart needs matplotlib: {_requirements.installer()} matplotlib")


def _time(timing: Timing) -> str:
    time = timing.in_a_loop
    return f"{time * 1e3:.0f} us" if timing.is_short else f"{time:.1f} ms"


def _draw(results: Results, kind: str) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure

    bars = [
        (each.work, each.timings[0], peer)
        for each in results.comparisons
        if (peer := each.best_peer)
    ]
    if not bars:
        raise BenchmarkError("No work has a peer, so there is nothing to chart.")
    speedups = [peer.in_a_loop / ours.in_a_loop for _, ours, peer in bars]
    labels = [
        f"{speedup:.2f}x: {_time(ours)}; {peer.contender}, {_time(peer)}"
        for speedup, (_, ours, peer) in zip(speedups, bars, strict=True)
    ]
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type, unused-ignore]
        figure = Figure(figsize=(9, 1.3 + 0.24 * len(bars)), layout="constrained")
        axes = figure.subplots()
        # Bars start at 1 on a log scale, so that half as fast is as long a bar as twice as fast.
        drawn = axes.barh(
            range(len(bars)), [each - 1 for each in speedups], left=1, color="#c8551b"
        )
        for bar, speedup, label in zip(drawn, speedups, labels, strict=True):
            axes.annotate(
                label,
                (max(speedup, 1), bar.get_center()[1]),
                (4, 0),
                textcoords="offset points",
                va="center",
            )
        lowest, highest = min(*speedups, 1), max(*speedups, 2)
        axes.set_xscale("log", base=2)
        axes.set_xlim(lowest, highest * (highest / lowest) ** 1.1)
        ticks = [2.0**power for power in range(-6, 12) if lowest <= 2.0**power <= highest]
        axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
        axes.set_yticks(range(len(bars)), [work for work, _, _ in bars])
        axes.set_ylim(len(bars) - 0.4, -0.6)
        axes.spines[["top", "right"]].set_visible(False)
        machine = textwrap.fill("; ".join(results.machine), 120)
        figure.suptitle(f"opkiln's speed over that of the fastest peer\n{machine}", fontsize=9)
        image = io.BytesIO()
        metadata = {"Date": None, "Creator": None} if kind == "svg" else None
        figure.savefig(image, format=kind, dpi=150, metadata=metadata)
    return image.getvalue()


def write(results: Results, path: Path) -> None:
    image = _draw(results, path.suffix.lower()[1:])
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(image)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

"""`opkiln bench`."""

import contextlib
import math
import os
import shlex
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TextIO

from absl import flags

import opkiln
from opkiln import _code_objects, _requirements, _variables
from opkiln.bench import _chart, _discovery, _results, _table, _workloads
from opkiln.bench._results import BenchmarkError, Results
from opkiln.cli import _flags

_BENCHMARKS = _discovery.find()
_MAX_JSON_BYTES = 2**24
FLAGS = flags.FlagValues()


def _choices_flag(
    name: str, choices: Sequence[str], what: str, aliases: Mapping[str, str] = {}
) -> flags.FlagHolder[list[str]]:
    text = f"{what}, from: {', '.join(choices)}. Default: all."
    return _flags.listed(FLAGS, name, text, _flags.ListParser(choices, aliases))


def _are_shapes(texts: Sequence[str]) -> bool:
    try:
        _workloads.parse(texts)
    except ValueError as error:
        raise flags.ValidationError(str(error)) from None
    return True


_DTYPE_NAMES = ["float32", "bfloat16", "float16"]
_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"} | {
    f"torch.{name}": name for name in _DTYPE_NAMES
}
_WORKLOAD_NAMES = [*_workloads.PARAMETERS, *_workloads.MATRICES]
_OPS = _choices_flag("ops", list(_BENCHMARKS), "What to time")
_WORKLOADS = _choices_flag("workloads", _WORKLOAD_NAMES, "The GPU's shapes")
_SHAPES = _flags.listed(
    FLAGS,
    "shapes",
    "Or your own: 4096x1024:12,1024 is 12 matrices and a vector.",
    _flags.ListParser(),
)
flags.register_validator(_SHAPES, _are_shapes)
_DTYPES = _choices_flag("dtypes", _DTYPE_NAMES, "The dtypes", _DTYPE_ALIASES)
_THREADS = _flags.listed(
    FLAGS, "threads", "The CPU's thread counts. Default: torch's.", _flags.ListParser()
)
flags.register_validator(
    _THREADS,
    lambda counts: all(
        count.isdecimal() and len(count) < 5 and 0 < int(count) <= 4096 for count in counts
    ),
    "Thread counts are whole numbers from 1 to 4096.",
)
_REPEATS = flags.DEFINE_integer(
    "repeats", 20, "Timings in each of three rounds.", 1, 10_000, flag_values=FLAGS
)
_FOLDER = flags.DEFINE_string(
    "folder", None, "Where `disk` and `disk-memory` write. Default: TMPDIR.", flag_values=FLAGS
)
_JSON = _flags.json(FLAGS)
_CHART = flags.DEFINE_string(
    "chart",
    None,
    "Draw a chart in this .svg, .png or .pdf file, with matplotlib.",
    flag_values=FLAGS,
)
flags.register_validator(
    _CHART,
    lambda name: name is None or Path(name).suffix.lower() in _chart.FORMATS,
    f"It must end in one of {', '.join(_chart.FORMATS)}.",
)
_LOAD = flags.DEFINE_string(
    "load", None, "Time nothing, and show the results in this JSON file.", flag_values=FLAGS
)


@contextlib.contextmanager
def _own_stdout() -> Iterator[TextIO]:
    """DeepSpeed and its compiler print to standard output. Within this block, that is stderr."""
    sys.stdout.flush()
    with open(os.dup(1), "w", errors="backslashreplace") as ours:
        os.dup2(2, 1)
        try:
            yield ours
        finally:
            sys.stdout.flush()
            os.dup2(ours.fileno(), 1)


def _check_folder(folder: str) -> None:
    """Raises if the disk benchmarks could not write there, before any peer is built."""
    try:
        tempfile.TemporaryDirectory(prefix="opkiln-", dir=folder).cleanup()
    except OSError as error:
        raise BenchmarkError(
            f"--folder must be a folder to write in, and {folder} is not: {error.strerror}."
        ) from None


def _measure(results: Results, table: TextIO) -> None:
    """Prints each row as it comes."""
    _variables.warn()
    names = list(dict.fromkeys(_OPS.value or _BENCHMARKS))
    folder = os.path.expanduser(_FOLDER.value) if _FOLDER.value else None
    if folder is not None and any(_BENCHMARKS[name].family == "offload" for name in names):
        _check_folder(folder)
    _requirements.require_torch()
    import torch

    from opkiln.bench import _gpu, _settings

    shapes, chosen = _workloads.parse(_SHAPES.value), _WORKLOADS.value or _WORKLOAD_NAMES
    own = {"own shapes": shapes} if shapes else {}
    own_matrices = [(math.prod(shape[:-1]), shape[-1]) for shape in dict.fromkeys(shapes)]
    settings = _settings.Settings(
        own or {name: each for name, each in _workloads.PARAMETERS.items() if name in chosen},
        own or _workloads.CPU_PARAMETERS,
        _DTYPES.value or _DTYPE_NAMES,
        [int(count) for count in _THREADS.value] or [torch.get_num_threads()],
        _REPEATS.value,
        own_matrices or [shape for name, shape in _workloads.MATRICES.items() if name in chosen],
        own_elements=sum(map(math.prod, shapes)) or None,
        folder=folder,
    )
    if not _OPS.value and not _gpu.is_present():
        names = [name for name in names if not _BENCHMARKS[name].needs_gpu]
        results.notes.append("torch sees no GPU, so only the CPU was timed.")

    needs_gpu = any(_BENCHMARKS[name].needs_gpu for name in names)
    with _gpu.explaining_lack_of_memory():
        if needs_gpu:
            results.machine.append(settings.gpu.description)
        results.machine.append(f"opkiln {opkiln.__version__}, torch {torch.__version__}")
        print(_table.header(results), file=table, flush=True)
        for number, name in enumerate(names, start=1):
            settings.stage = f"{number} of {len(names)}"
            outcomes = 0
            for result in _BENCHMARKS[name].load()(settings):
                outcomes += 1
                if not isinstance(result, str):
                    results.comparisons.append(result)
                    rows = _table.rows(results, len(results.comparisons) - 1)
                    print(rows, file=table, flush=True)
                elif result not in results.notes:
                    results.notes.append(result)
            if not outcomes:
                results.notes.append(f"{name} takes none of the chosen dtypes or workloads.")
        if needs_gpu:
            results.notes += settings.gpu.notes


def _load(name: str) -> Results:
    with open(os.path.expanduser(name), "rb") as file:
        content = file.read(_MAX_JSON_BYTES + 1)
    if len(content) > _MAX_JSON_BYTES:
        raise BenchmarkError(f"{name} is over 16 MiB, which no results are.")
    return _results.from_json(name, content)


def _run(chart: Path | None) -> None:
    if chart is not None:
        _chart.check(chart)
    if _LOAD.value is not None:
        results = _load(_LOAD.value)
        print(results.to_json() if _JSON.value else _table.whole(results))
    else:
        chosen = [
            FLAGS[name] for name in ("ops", "workloads", "shapes", "dtypes", "threads", "repeats")
        ]
        results = Results(
            shlex.join(["opkiln", "bench", *(flag.serialize() for flag in chosen if flag.present)]),
            [],
        )
        with _own_stdout() as stdout:
            table = sys.stderr if _JSON.value else stdout
            try:
                _measure(results, table)
            except BaseException:  # Minutes of results are worth keeping, even after Ctrl-C.
                results.notes.append("The run stopped early.")
                raise
            finally:
                if results.machine:
                    print(_table.footer(results), file=table)
                if _JSON.value and results.machine:
                    print(results.to_json(), file=stdout)
    if chart is not None:
        _chart.write(results, chart)


def run() -> int:
    try:
        _run(None if _CHART.value is None else Path(os.path.expanduser(_CHART.value)))
    except BrokenPipeError:
        raise
    except (ImportError, OSError, BenchmarkError, _code_objects.NoCodeError) as error:
        print(f"opkiln bench: {error}", file=sys.stderr)
        return 1
    return 0

"""`opkiln bench`."""

import importlib
import sys
from collections.abc import Sequence

from absl import flags

import opkiln
from opkiln import _catalog, _code_objects, _requirements
from opkiln.bench import _report, _workloads


def _choices_flag(name: str, choices: Sequence[str], what: str) -> flags.FlagHolder[list[str]]:
    described = f"{what}, from: {', '.join(choices)}."
    holder = flags.DEFINE_list(name, list(choices), described, module_name=__name__)
    flags.register_validator(
        holder, lambda chosen: chosen and set(chosen) <= set(choices), message=described
    )
    return holder


_ONLY = _choices_flag("only", list(_catalog.BENCHMARKS), "The benchmarks to run")
_WORKLOADS = _choices_flag("workloads", list(_workloads.PARAMETERS), "The sets of shapes to time")
_DTYPES = _choices_flag("dtypes", ["float32", "bfloat16", "float16"], "The dtypes to time")
_REPEATS = flags.DEFINE_integer("repeats", 20, "Timings in each of three rounds.", lower_bound=1)
_THREADS = flags.DEFINE_list("threads", [], "The CPU's thread counts to time. By default, torch's.")
flags.register_validator(
    _THREADS,
    lambda counts: all(count.isdecimal() and 0 < int(count) <= 4096 for count in counts),
    message="Thread counts are whole numbers from 1 to 4096.",
)


def _print_results() -> None:
    _requirements.require_torch()
    import torch

    from opkiln.bench import _gpu, _settings

    threads = [int(count) for count in _THREADS.value] or [torch.get_num_threads()]
    settings = _settings.Settings(_WORKLOADS.value, _DTYPES.value, threads, _REPEATS.value)
    notes = []
    with _gpu.Gpu.explaining_lack_of_memory():
        print(f"opkiln {opkiln.__version__}, torch {torch.__version__}")
        if any(not name.startswith("cpu-") for name in _ONLY.value):
            print(settings.gpu.description)
        print(f"\n{_report.HEADER}", flush=True)
        for name in _ONLY.value:
            module = importlib.import_module(_catalog.BENCHMARKS[name])
            for result in getattr(module, name.replace("-", "_"))(settings):
                if isinstance(result, str):
                    notes.append(result)
                else:
                    print(_report.rows(result), flush=True)
    print("", *dict.fromkeys(notes), sep="\n")


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        sys.exit(f"opkiln bench takes only flags, not {argv[1]!r}. See --help.")
    try:
        _print_results()
    except (ImportError, _report.BenchmarkError, _code_objects.NoCodeError) as error:
        sys.exit(f"opkiln bench: {error}")

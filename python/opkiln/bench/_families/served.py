"""Small calls of the ops that opkiln serves to DeepSpeed, beside DeepSpeed's own builds of them."""

from opkiln.bench import _op_benchmark, _peers, _workloads
from opkiln.bench._families import activation, norm, quantize, tokens
from opkiln.bench._families._row_ops import DTYPES
from opkiln.bench._harness import Outcomes
from opkiln.bench._settings import Settings

ON_GPU = ["small-served"]


def small_served(settings: Settings) -> Outcomes:
    notes: list[str] = []
    if _peers.required_modules(settings, "inference_core_ops", notes):
        for benchmarks, dtypes in (
            (norm.beside_deepspeed(settings, notes), DTYPES),
            (activation.beside_deepspeed(settings, notes), DTYPES),
            ([activation.spatial_benchmark(settings, notes)], ["float16"]),
            ([tokens.gather_benchmark(settings, notes)], DTYPES),
            (quantize.integer_benchmarks(settings, notes), ["float16"]),
            (quantize.float_benchmarks(settings, notes), ["bfloat16", "float16"]),
        ):
            for benchmark in benchmarks:
                contenders = benchmark.contenders.items()
                small = benchmark._replace(
                    name=f"served {benchmark.name}",
                    bytes_per_element=None,
                    contenders={name: each for name, each in contenders if "DeepSpeed" in name},
                )
                for dtype in _op_benchmark.first_chosen(settings, *dtypes):
                    yield from _op_benchmark.run(settings, small, _workloads.SMALL, dtype)
    yield from (note for note in notes if "DeepSpeed" in note)

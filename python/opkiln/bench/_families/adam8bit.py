"""8-bit AdamW beside bitsandbytes', and beside AdamW with state in the parameters' dtype."""

import importlib

import opkiln.optim
from opkiln.bench import _op_benchmark, _optimizer_benchmark, _peers, _workloads
from opkiln.bench._families._optimizers import ADAMW, like_adamw
from opkiln.bench._harness import Outcomes
from opkiln.bench._settings import Settings

ON_GPU = ["adamw-8bit"]


def adamw_8bit(settings: Settings) -> Outcomes:
    notes: list[str] = []
    contenders = {"opkiln.optim": opkiln.optim.AdamW8bit, "opkiln, not 8-bit": opkiln.optim.AdamW}
    if _peers.is_importable("bitsandbytes", "bitsandbytes", notes):
        contenders["bitsandbytes"] = importlib.import_module("bitsandbytes.optim").AdamW8bit
    workloads = {"48x4096x4096": _workloads.SQUARE_WEIGHTS}
    for dtype in _op_benchmark.first_chosen(settings, "bfloat16", "float32"):
        # Three passes are the parameter's and its gradient's. Two bytes are read and written too.
        benchmark = like_adamw("8-bit AdamW", 3 + 4 // dtype.itemsize, ADAMW, **contenders)
        for name, shapes in (settings.workloads if settings.own_elements else workloads).items():
            dtype_name = str(dtype).removeprefix("torch.")
            settings.show_progress(work := f"{benchmark.name} {name} {dtype_name}")
            yield from _optimizer_benchmark.run(settings.gpu, benchmark, work, shapes, dtype_name)
    yield from notes

"""Generating with kernel injection, beside DeepSpeed's own op and plain transformers."""

import contextlib
import copy
import functools
import importlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from opkiln.bench import _op_benchmark, _peers, _workloads
from opkiln.bench._families import _generation
from opkiln.bench._families._generation import Generate
from opkiln.bench._harness import Outcomes
from opkiln.bench._settings import Settings
from opkiln.deepspeed._hook import serving

ON_GPU = ["generate"]

_OURS = "DeepSpeed on opkiln"


def _generator(model: Any, module: Any, dtype: torch.dtype) -> Generate:
    """`module` is the op to inject, or None for the model as it is."""
    model = copy.deepcopy(model).to(dtype)
    is_own = module is not None and not isinstance(module, serving.ServedOp)

    def context() -> contextlib.AbstractContextManager[None]:
        return serving.left_to_deepspeed("transformer_inference" if is_own else "")

    if module is not None:
        bindings = importlib.import_module("deepspeed.ops.transformer.inference.op_binding.base")
        with context(), mock.patch.object(bindings.BaseOp, "inference_module", module):
            model = importlib.import_module("deepspeed").init_inference(
                model, dtype=dtype, replace_with_kernel_inject=True
            )

    def generate(prompt: Tensor, **more: Any) -> Any:
        with context():
            return _generation.greedy(model)(prompt, **more)

    vars(generate)["model"] = model
    return generate


def _graphs_note(work: str, model: Any) -> str:
    """Graphs come unasked only under some conditions, so two runs may differ in this."""
    layers = [each.opkiln_graphs for each in model.modules() if hasattr(each, "opkiln_graphs")]
    count = sum(each is not None and each.are_captured for each in layers)
    return f"{work}: {count} of opkiln's {len(layers)} layers replayed graphs."


def _generations(
    settings: Settings, exact: Any, modules: dict[str, Any], batch: int, dtype: torch.dtype
) -> Outcomes:
    work = _generation.name_work("generate", batch, dtype)
    ours = _generator(exact, modules[_OURS], dtype)

    def generators() -> Iterator[tuple[str, Generate]]:
        yield _OURS, ours
        yield "transformers", _generator(exact, None, dtype)
        # DeepSpeed's own op comes last, because each new engine would take its workspace away.
        if "DeepSpeed" in modules:
            yield "DeepSpeed", _generator(exact, modules["DeepSpeed"], dtype)

    yield from _generation.run(settings, work, exact, generators(), batch)
    yield _graphs_note(work, vars(ours)["model"])


def _checks(settings: Settings, model: Any, dtype: torch.dtype) -> Outcomes:
    """Times what injection does before it changes the model, which DeepSpeed does not do at all."""
    from opkiln.deepspeed._ops.transformer_inference.injection.model import Injection

    config = importlib.import_module("deepspeed.inference.config").DeepSpeedInferenceConfig(
        dtype=dtype
    )
    check = functools.partial(Injection, model, config, None)
    yield _generation.compare(settings, "check before injection", {_OURS: check})


def generate(settings: Settings) -> Outcomes:
    notes: list[str] = []
    for dtype in _op_benchmark.first_chosen(settings, "float16", "bfloat16"):
        if _peers.is_importable("transformers", "transformers", notes) and (
            modules := _peers.required_modules(settings, "transformer_inference", notes)
        ):
            transformers = importlib.import_module("transformers")
            torch.manual_seed(0)
            config = transformers.GPT2Config(**_workloads.GPT2_LARGE, eos_token_id=None)
            with torch.device(settings.gpu.device):
                exact = transformers.GPT2LMHeadModel(config).eval()
            for batch in _workloads.GENERATION_BATCHES:
                yield from _generations(settings, exact, modules, batch, dtype)
            yield from _checks(settings, exact, dtype)
    yield from notes

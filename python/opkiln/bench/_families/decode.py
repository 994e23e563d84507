"""Generating with kernel injection, beside DeepSpeed's own op and plain transformers."""

import contextlib
import copy
import functools
import importlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from opkiln.bench import _harness, _op_benchmark, _peers, _workloads
from opkiln.bench._families import _generation
from opkiln.bench._gpu import Gpu
from opkiln.bench._harness import Outcomes
from opkiln.bench._results import milliseconds
from opkiln.bench._settings import Settings
from opkiln.deepspeed._hook import serving

ON_GPU = ["generate"]


_OURS = "DeepSpeed on opkiln"


def _generator(model: Any, module: Any, dtype: torch.dtype) -> Callable[..., Any]:
    """`module` is the op to inject, or None for the model as it is."""
    tokens = _workloads.NEW_TOKENS
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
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
            return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options, **more)

    vars(generate)["model"] = model
    return generate


def _graphs_note(work: str, model: Any) -> str:
    """Graphs come unasked only under some conditions, so two runs may differ in this."""
    layers = [each.opkiln_graphs for each in model.modules() if hasattr(each, "opkiln_graphs")]
    count = sum(each is not None and each.are_captured for each in layers)
    return f"{work}: {count} of opkiln's {len(layers)} layers replayed graphs."


def _seconds_on_host(gpu: Gpu, generate: Callable[..., Any]) -> float:
    """transformers waits for each token, so the wait is brought forward, timed and taken off."""
    waits = []

    def wait(tokens: Tensor, scores: Tensor) -> Tensor:
        waits.append(gpu.seconds_to_finish())
        return scores

    processors = importlib.import_module("transformers").LogitsProcessorList([wait])
    return gpu.seconds_once(functools.partial(generate, logits_processor=processors)) - sum(waits)


def _generations(
    settings: Settings, exact: Any, modules: dict[str, Any], batch: int, dtype: torch.dtype
) -> Outcomes:
    work = f"generate {batch}x{_workloads.NEW_TOKENS} {str(dtype).removeprefix('torch.')}"
    settings.show_progress(work)
    shape = batch, _workloads.PROMPT_TOKENS
    prompt = torch.randint(exact.config.vocab_size, shape, device=settings.gpu.device)
    # DeepSpeed's own op comes last, because each new engine would take its workspace away.
    ordered = {_OURS: modules[_OURS], "transformers": None} | modules
    verified, notes = _harness.verify(
        work,
        ((name, _generator(exact, module, dtype)) for name, module in ordered.items()),
        lambda generate: _generation.is_greedy(exact, generate(prompt), prompt.size(1)),
        peers_may_raise=True,
    )
    yield from notes
    calls: dict[str, Callable[..., Any]] = {
        name: functools.partial(generator, prompt) for name, generator in verified.items()
    }
    on_host = {name: _seconds_on_host(settings.gpu, call) for name, call in calls.items()}
    comparison = _generation.compare(settings, work, calls)
    for timing in comparison.timings:
        timing.on_host = milliseconds(on_host[timing.contender])
    yield comparison
    yield _graphs_note(work, vars(verified[_OURS])["model"])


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

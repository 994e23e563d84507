"""What the benchmarks of generating text share: the model, the check and the timing."""

import functools
import importlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from opkiln.bench import _harness, _workloads
from opkiln.bench._gpu import Gpu
from opkiln.bench._harness import Outcomes, Samples
from opkiln.bench._results import Comparison, milliseconds
from opkiln.bench._settings import Settings

_MOST_GENERATIONS = 5  # A generation takes about a second.
_LOGIT_TOLERANCE = 0.1

# Takes a prompt and further options of transformers' `generate`, and returns the whole text.
Generate = Callable[..., Any]


def random_llama(device: torch.device, dtype: torch.dtype) -> Any:
    transformers = importlib.import_module("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**_workloads.LLAMA_1B, bos_token_id=None, eos_token_id=None)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def name_work(name: str, prompts: int, dtype: torch.dtype) -> str:
    return f"{name} {prompts}x{_workloads.NEW_TOKENS} {str(dtype).removeprefix('torch.')}"


def greedy(model: Any) -> Generate:
    tokens = _workloads.NEW_TOKENS
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    return lambda prompt, **more: model.generate(
        prompt, attention_mask=torch.ones_like(prompt), **options, **more
    )


@torch.no_grad()
def is_greedy(exact: Any, text: Tensor, start: int) -> bool:
    """Rounding may swap two tokens that are as likely, so each need only be nearly the best."""
    logits = exact(text[:, :-1]).logits[:, start - 1 :]
    chosen = logits.gather(-1, text[:, start:, None])
    return bool((logits.amax(-1, keepdim=True) - chosen < _LOGIT_TOLERANCE).all())


def compare(settings: Settings, work: str, calls: Mapping[str, Callable[..., Any]]) -> Comparison:
    """These calls wait for the GPU, so only the profiler can find its time."""
    return _harness.compare(
        work,
        calls,
        lambda call: Samples([settings.gpu.seconds_once(call)]),
        on_gpu=lambda call, _: settings.gpu.seconds_profiled(call),
        rounds=min(settings.repeats, _MOST_GENERATIONS),
    )


def _seconds_on_host(gpu: Gpu, generate: Generate) -> float:
    """transformers waits for each token, so the wait is brought forward, timed and taken off."""
    waits = []

    def wait(tokens: Tensor, scores: Tensor) -> Tensor:
        waits.append(gpu.seconds_to_finish())
        return scores

    processors = importlib.import_module("transformers").LogitsProcessorList([wait])
    return gpu.seconds_once(functools.partial(generate, logits_processor=processors)) - sum(waits)


def run(
    settings: Settings,
    work: str,
    exact: Any,
    generators: Iterable[tuple[str, Generate]],
    batch: int,
) -> Outcomes:
    """Times each generator whose text the model `exact` accepts, on one batch of random prompts."""
    settings.show_progress(work)
    shape = batch, _workloads.PROMPT_TOKENS
    prompt = torch.randint(exact.config.vocab_size, shape, device=settings.gpu.device)
    verified, notes = _harness.verify(
        work,
        generators,
        lambda generate: is_greedy(exact, generate(prompt), prompt.size(1)),
        peers_may_raise=True,
    )
    yield from notes
    calls = {name: functools.partial(generate, prompt) for name, generate in verified.items()}
    on_host = {name: _seconds_on_host(settings.gpu, call) for name, call in calls.items()}
    comparison = compare(settings, work, calls)
    for timing in comparison.timings:
        timing.on_host = milliseconds(on_host[timing.contender])
    yield comparison

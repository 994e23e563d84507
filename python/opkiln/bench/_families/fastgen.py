"""FastGen beside transformers' `generate`, on many prompts of mixed lengths."""

import copy
import functools
import importlib
import logging
import random
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opkiln.bench import _harness, _op_benchmark, _peers, _workloads
from opkiln.bench._families import _generation
from opkiln.bench._harness import Outcomes
from opkiln.bench._settings import Settings

ON_GPU = ["fastgen"]

_OURS = "DeepSpeed on opkiln"
_PAGE_SIZE = 64  # No head size has smaller ones.

# Returns the new tokens, as [prompts, tokens].
Generate = Callable[[], Tensor]


def _engine(model: Any, prompts: Sequence[Tensor]) -> Any:
    fastgen = importlib.import_module("deepspeed.inference.v2")
    blocks = sum((len(each) + _workloads.NEW_TOKENS) // _PAGE_SIZE + 1 for each in prompts)
    limits = {
        "max_ragged_batch_size": _workloads.TOKENS_IN_PUT,
        "max_ragged_sequence_count": len(prompts),
        "memory_config": {"mode": "allocate", "size": blocks},
    }
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        config = fastgen.RaggedInferenceEngineConfig(state_manager=limits)
        return fastgen.build_hf_engine(folder, config, debug_level=logging.WARNING)


def _with_fastgen(engine: Any, prompts: Sequence[Tensor]) -> Tensor:
    """Puts as many whole prompts at a time as fit, and then one token of each."""
    groups: list[list[int]] = [[]]
    for uid, prompt in enumerate(prompts):
        if sum(len(prompts[each]) for each in groups[-1]) + len(prompt) > _workloads.TOKENS_IN_PUT:
            groups.append([])
        groups[-1].append(uid)
    firsts = [engine.put(uids, [prompts[each] for each in uids]).argmax(-1) for uids in groups]
    uids, columns = range(len(prompts)), [torch.cat(firsts).cpu()]
    while len(columns) < _workloads.NEW_TOKENS:
        columns.append(engine.put(uids, columns[-1].split(1)).argmax(-1).cpu())
    for uid in uids:
        engine.flush(uid)
    return torch.stack(columns, 1)


def _with_transformers(model: Any, prompts: Sequence[Tensor]) -> Tensor:
    """All the prompts are one batch, padded on the left."""
    flipped = torch.nn.utils.rnn.pad_sequence([each.flip(0) for each in prompts], True, -1)
    ids, count = flipped.flip(1).to(model.device), _workloads.NEW_TOKENS
    options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
    text: Tensor = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), **options)
    return text[:, -count:].cpu()


def _is_greedy(exact: Any, prompts: Sequence[Tensor], generate: Generate) -> bool:
    return all(
        _generation.is_greedy(exact, torch.cat([prompt, new])[None].to(exact.device), len(prompt))
        for prompt, new in zip(prompts, generate(), strict=True)
    )


def fastgen(settings: Settings) -> Outcomes:
    notes: list[str] = []
    for dtype in _op_benchmark.first_chosen(settings, "float16", "bfloat16"):
        if not _peers.is_importable("transformers", "transformers", notes):
            break
        if not _peers.is_importable("deepspeed", "DeepSpeed", notes):
            break
        importlib.import_module("opkiln.deepspeed").enable()
        lengths = list(_workloads.PROMPT_LENGTHS)
        work = _generation.name_work("fastgen", len(lengths), dtype)
        settings.show_progress(work)
        random.Random(0).shuffle(lengths)
        model = _generation.random_llama(settings.gpu.device, dtype)
        prompts = [torch.randint(model.config.vocab_size, (each,)) for each in lengths]
        contenders: dict[str, Generate] = {
            _OURS: functools.partial(_with_fastgen, _engine(model, prompts), prompts),
            "transformers": functools.partial(_with_transformers, model, prompts),
        }
        is_right = functools.partial(_is_greedy, copy.deepcopy(model).float(), prompts)
        verified, objections = _harness.verify(work, contenders.items(), is_right)
        yield from objections
        comparison = _generation.compare(settings, work, verified)
        yield comparison
        tokens = len(prompts) * _workloads.NEW_TOKENS
        rates = (f"{it.contender} {tokens / it.in_a_loop * 1e3:,.0f}" for it in comparison.timings)
        yield f"{work}, new tokens a second: {', '.join(rates)}."
    yield from notes

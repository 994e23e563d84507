"""Generating in DeepSpeed's hybrid engine under ZeRO-2, beside plain transformers."""

import contextlib
import copy
import gc
import importlib
import os
from typing import Any
from unittest import mock

import torch

import opkiln.deepspeed
from opkiln.bench import _op_benchmark, _peers, _workloads
from opkiln.bench._families import _generation
from opkiln.bench._harness import Outcomes
from opkiln.bench._results import BenchmarkError
from opkiln.bench._settings import Settings
from opkiln.deepspeed import _one_rank
from opkiln.deepspeed._hook import serving

ON_GPU = ["hybrid"]

_OURS, _WITH_GRAPHS = "DeepSpeed on opkiln", "DeepSpeed on opkiln, graphs"
_GRAPHS = "enable_graph_capture"


def _options_by_contender(notes: list[str]) -> dict[str, dict[str, bool]]:
    config = importlib.import_module("deepspeed.runtime.config").HybridEngineConfig()
    if hasattr(config, _GRAPHS):
        return {_OURS: {}, _WITH_GRAPHS: {_GRAPHS: True}}
    notes.append(f"This DeepSpeed's hybrid engine has no {_GRAPHS}.")
    return {_OURS: {}}


def _engine(model: Any, options: dict[str, bool]) -> Any:
    """It takes no step. The optimizer is there so that ZeRO keeps the weights as for training."""
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "fp16" if model.dtype == torch.float16 else "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"torch_adam": True}},
        "zero_optimization": {"stage": 2},
        "hybrid_engine": {"enabled": True, **options},
    }
    _one_rank.start()
    with mock.patch.dict(os.environ, LOCAL_RANK="0"):
        engine, *_ = importlib.import_module("deepspeed").initialize(
            model=model, model_parameters=model.parameters(), config=config
        )
    if len(engine._inference_containers) != model.config.num_hidden_layers:
        raise BenchmarkError("The hybrid engine did not take every layer; its own line says why.")
    engine.eval()
    return engine


def _graphs_note(work: str, engine: Any) -> str:
    layers = [each.graphs for each in engine._inference_containers]
    count = sum(each is not None and each.are_captured for each in layers)
    return f"{work}: with {_GRAPHS}, {count} of {len(layers)} layers replayed graphs."


def _generations(settings: Settings, dtype: torch.dtype, notes: list[str]) -> Outcomes:
    # An engine may cast RoPE's frequencies too, so every model starts with them rounded.
    plain = _generation.random_llama(settings.gpu.device, dtype).to(dtype)
    exact = copy.deepcopy(plain).float()
    with contextlib.ExitStack() as stack:
        engines = {}
        for name, options in _options_by_contender(notes).items():
            engines[name] = _engine(copy.deepcopy(plain), options)
            stack.callback(engines[name].destroy)
        models = {name: engine.module for name, engine in engines.items()} | {"transformers": plain}
        for batch in _workloads.GENERATION_BATCHES:
            work = _generation.name_work("hybrid", batch, dtype)
            generators = ((name, _generation.greedy(model)) for name, model in models.items())
            yield from _generation.run(settings, work, exact, generators, batch)
            if _WITH_GRAPHS in engines:
                yield _graphs_note(work, engines[_WITH_GRAPHS])


def hybrid(settings: Settings) -> Outcomes:
    notes: list[str] = []
    opkiln.deepspeed.enable()
    packages = {"transformers": "transformers", "deepspeed": "DeepSpeed"}
    for dtype in _op_benchmark.first_chosen(settings, "float16", "bfloat16"):
        if all(_peers.is_importable(*each, notes) for each in packages.items()):
            if not serving.serves("transformer_inference"):
                raise BenchmarkError(
                    "opkiln does not serve transformer_inference here. `opkiln report` says why."
                )
            yield from _generations(settings, dtype, notes)
            gc.collect()  # An engine and its model refer to each other, and hold gigabytes.
    yield from notes

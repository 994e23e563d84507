"""A whole training step of a Llama, patched, beside transformers' own and Liger's."""

import contextlib
import copy
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import opkiln.optim
import opkiln.transformers
from opkiln.bench import _harness, _op_benchmark, _peers, _workloads
from opkiln.bench._harness import Outcomes, Samples
from opkiln.bench._settings import Settings

ON_GPU = ["step", "step-unfused", "step-lora"]

_LR = 1e-5
_TORCH_ADAMW = functools.partial(torch.optim.AdamW, fused=True)


class _Trainer(NamedTuple):
    """One contender. All of them train the same parameters, in turn."""

    model: Any
    optimizer: Callable[..., torch.optim.Optimizer] = _TORCH_ADAMW
    context: Callable[[], Any] = contextlib.nullcontext
    micro_batches: int = 1

    def backward(self, tokens: Tensor) -> None:
        with self.context():
            for part in tokens.chunk(self.micro_batches):
                loss = self.model(input_ids=part, labels=part, use_cache=False).loss
                (loss if self.micro_batches == 1 else loss / self.micro_batches).backward()

    def trained(self) -> list[Tensor]:
        return [each for each in self.model.parameters() if each.requires_grad]

    def stepper(self, tokens: Tensor) -> Callable[[], None]:
        """The optimizer's state lasts as long as the function, so only one is ever in memory."""
        optimizer = self.optimizer(self.trained(), lr=_LR)

        def step() -> None:
            self.backward(tokens)
            optimizer.step()
            optimizer.zero_grad()

        return step

    def gradients(self, tokens: Tensor) -> Tensor:
        self.backward(tokens)
        grads = torch.cat([each.grad.flatten() for each in self.trained() if each.grad is not None])
        self.model.zero_grad()
        return grads


def _llamas(device: torch.device, dtype: torch.dtype, has_lora: bool) -> Iterator[Any]:
    """Yields models that share their parameters, and nothing else."""
    transformers = importlib.import_module("transformers")
    weights = None
    while True:
        torch.manual_seed(0)
        config = transformers.LlamaConfig(**_workloads.LLAMA_1B, tie_word_embeddings=True)
        with device:
            model = transformers.AutoModelForCausalLM.from_config(config).to(dtype).train()
        if has_lora:
            peft = importlib.import_module("peft")
            options = {"target_modules": "all-linear", "init_lora_weights": False}
            model = peft.get_peft_model(model, peft.LoraConfig(r=_workloads.LORA_RANK, **options))
        weights = weights or model.state_dict(keep_vars=True)
        for name, weight in weights.items():
            path, _, key = name.rpartition(".")
            setattr(model.get_submodule(path), key, weight)
        yield model


def _on_liger(model: Any) -> _Trainer:
    """Liger changes transformers' module for every model, so that holds only during its turns."""
    source = vars(importlib.import_module("transformers.models.llama.modeling_llama"))
    liger = importlib.import_module("liger_kernel.transformers")
    with _swapped(source, {}):
        liger.apply_liger_kernel_to_llama(model=getattr(model, "get_base_model", lambda: model)())
        changed = dict(source)
    return _Trainer(model, context=lambda: _swapped(source, changed))


@contextlib.contextmanager
def _swapped(names: dict[str, Any], changed: dict[str, Any]) -> Iterator[None]:
    before = dict(names)
    names.update(changed)
    try:
        yield
    finally:
        names.update(before)


def _trainers(models: Iterator[Any], is_unfused: bool, notes: list[str]) -> dict[str, _Trainer]:
    ours, theirs = _Trainer(next(models), opkiln.optim.AdamW), _Trainer(next(models))
    opkiln.transformers.patch(ours.model)
    if is_unfused:
        notes.append("torch's math path takes each batch in two halves, to fit in memory.")
        math = functools.partial(sdpa_kernel, SDPBackend.MATH)
        return {
            "opkiln": ours._replace(context=math),
            "transformers": theirs._replace(context=math, micro_batches=2),
        }
    has_liger = _peers.is_importable("liger_kernel", "Liger", notes)
    liger = {"Liger": _on_liger(next(models))} if has_liger else {}
    return {"opkiln": ours, "transformers": theirs, **liger}


def _compare(
    settings: Settings, work: str, trainers: dict[str, _Trainer], tokens: Tensor
) -> Outcomes:
    gpu, plain = settings.gpu, trainers["transformers"]
    exact = _Trainer(copy.deepcopy(plain.model).float(), micro_batches=len(tokens)).gradients(
        tokens
    )
    allowed = 2 * (plain.gradients(tokens) - exact).norm()

    def is_right(trainer: _Trainer) -> bool:
        return bool((trainer.gradients(tokens) - exact).norm() <= allowed)

    def sample(trainer: _Trainer) -> Samples:
        (step := trainer.stepper(tokens))()
        in_a_loop, on_host = zip(*gpu.seconds_of_calls(step), strict=True)
        return Samples(in_a_loop, on_host=on_host)

    def on_gpu(trainer: _Trainer, on_host: float) -> float | None:
        (step := trainer.stepper(tokens))()
        return gpu.seconds_profiled(step)

    def peak(trainer: _Trainer) -> float:
        def two_steps() -> None:
            (step := trainer.stepper(tokens))()
            step()

        weights = sum(each.nbytes for each in trainer.model.parameters())
        return float(weights + gpu.peak_bytes(two_steps)) / 2**30

    fault = "had over twice transformers' error in its gradients"
    verified, notes = _harness.verify(work, trainers.items(), is_right, fault, peers_may_raise=True)
    yield from notes
    yield _harness.compare(work, verified, sample, on_gpu=on_gpu, alternates=True)
    peaks = (f"{name} {peak(trainer):.2f}" for name, trainer in verified.items())
    yield f"{work}, peak GiB with the weights and the optimizer's state: {', '.join(peaks)}."


def _run(
    settings: Settings, name: str, *, is_unfused: bool = False, lora: bool = False
) -> Outcomes:
    notes: list[str] = []
    packages = {"transformers": "transformers"} | ({"peft": "PEFT"} if lora else {})
    if all(_peers.is_importable(*each, notes) for each in packages.items()):
        for dtype in _op_benchmark.first_chosen(settings, "bfloat16"):
            shape = _workloads.LORA_BATCH if lora else _workloads.STEP_BATCH
            settings.show_progress(work := f"{name} {'x'.join(map(str, shape))} bfloat16")
            device = settings.gpu.device
            trainers = _trainers(_llamas(device, dtype, lora), is_unfused, notes)
            tokens = torch.randint(_workloads.LLAMA_1B["vocab_size"], shape, device=device)
            yield from _compare(settings, work, trainers, tokens)
    yield from notes


def step(settings: Settings) -> Outcomes:
    return _run(settings, "Llama-1B step")


def step_unfused(settings: Settings) -> Outcomes:
    """As on a card for which torch has no fused attention."""
    return _run(settings, "Llama-1B step, no fused SDPA,", is_unfused=True)


def step_lora(settings: Settings) -> Outcomes:
    return _run(settings, "Llama-1B LoRA step", lora=True)

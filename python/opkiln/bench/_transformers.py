"""Generating with kernel injection, and training a BERT layer, beside DeepSpeed's own and torch."""

import contextlib
import copy
import functools
import importlib
import statistics
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from opkiln.bench import _contest, _peers, _workloads
from opkiln.bench._contest import Contest, Entry, Results
from opkiln.bench._results import Comparison, Timing, milliseconds
from opkiln.bench._settings import Settings
from opkiln.bench._workloads import Shape
from opkiln.deepspeed._hook import serving

_OURS = "DeepSpeed on opkiln"
_MOST_GENERATIONS = 5  # Each takes about a second.
_LOGIT_TOLERANCE = 0.1
_DROPOUT = 0.1


def _modules(settings: Settings, op: str, notes: list[str]) -> dict[str, Any]:
    modules = _peers.modules(settings, op, notes)
    if not modules:
        notes.append(f"{op} has no interface but DeepSpeed's, so it was not timed.")
    return modules


def _generator(model: Any, module: Any, dtype: torch.dtype) -> Callable[[Tensor], Any]:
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

    def generate(prompt: Tensor) -> Any:
        with context():
            return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)

    return generate


@torch.no_grad()
def _is_greedy(exact: Any, prompt: Tensor, generate: Callable[[Tensor], Tensor]) -> bool:
    """Rounding may swap two tokens that are as likely, so each need only be nearly the best."""
    text, start = generate(prompt), prompt.size(1)
    logits = exact(text[:, :-1]).logits[:, start - 1 :]
    chosen = logits.gather(-1, text[:, start:, None])
    return bool((logits.amax(-1, keepdim=True) - chosen < _LOGIT_TOLERANCE).all())


def _generations(
    settings: Settings, exact: Any, modules: dict[str, Any], batch: int, dtype: torch.dtype
) -> Results:
    work = f"generate {batch}x{_workloads.NEW_TOKENS} {str(dtype).removeprefix('torch.')}"
    settings.show_progress(work)
    shape = batch, _workloads.PROMPT_TOKENS
    prompt = torch.randint(exact.config.vocab_size, shape, device=settings.gpu.device)
    calls = {}
    # DeepSpeed's own op comes last, as each new engine would take its workspace away.
    for name, module in ({_OURS: modules[_OURS], "transformers": None} | modules).items():
        generate = _generator(exact, module, dtype)
        note = _contest.judge(work, name, functools.partial(_is_greedy, exact, prompt, generate))
        if note is None:
            calls[name] = functools.partial(generate, prompt)
        else:
            yield note
    rounds = range(min(settings.repeats, _MOST_GENERATIONS))
    samples = [[settings.gpu.seconds_once(call) for call in calls.values()] for _ in rounds]
    medians = (milliseconds(statistics.median(each)) for each in zip(*samples, strict=True))
    yield Comparison(work, None, [Timing(*pair, None) for pair in zip(calls, medians, strict=True)])


def generate(settings: Settings) -> Results:
    notes: list[str] = []
    for dtype in _contest.first_chosen(settings, "float16", "bfloat16"):
        if _peers.is_importable("transformers", "transformers", notes) and (
            modules := _modules(settings, "transformer_inference", notes)
        ):
            transformers = importlib.import_module("transformers")
            torch.manual_seed(0)
            config = transformers.GPT2Config(**_workloads.GPT2_LARGE, eos_token_id=None)
            with torch.device(settings.gpu.device):
                exact = transformers.GPT2LMHeadModel(config).eval()
            for batch in _workloads.GENERATION_BATCHES:
                yield from _generations(settings, exact, modules, batch, dtype)
    yield from notes


def _step(forward: Callable[[Tensor], Tensor], layer: Any) -> Callable[[Tensor, Tensor], Tensor]:
    """The step finds every gradient, and returns the input's."""
    parameters = list(layer.parameters())

    def step(input: Tensor, grad: Tensor) -> Tensor:
        input = input.detach().requires_grad_()
        return torch.autograd.grad(forward(input), [input, *parameters], grad)[0]

    return step


def _torchs_step(weights: Sequence[Tensor], mask: Tensor, dropout: float) -> Callable[..., Tensor]:
    inner, width = weights[4].shape
    gelu = functools.partial(functional.gelu, approximate="tanh")
    layer = torch.nn.TransformerEncoderLayer(
        width, width // _workloads.BERT_HEAD_SIZE, inner, dropout, gelu, 1e-12, batch_first=True
    ).to(weights[0])
    layer.dropout.p = 0.0  # BERT has none after the activation.
    layer.load_state_dict(dict(zip(layer.state_dict(), weights, strict=True)))
    return _step(functools.partial(layer, src_key_padding_mask=mask.to(weights[0])), layer)


def _deepspeeds_step(
    module: Any, weights: Sequence[Tensor], mask: Tensor, dropout: float
) -> Callable[..., Tensor]:
    front_end = importlib.import_module("deepspeed.ops.transformer.transformer")
    inner, width = weights[4].shape
    sizes = len(mask), width, inner, width // _workloads.BERT_HEAD_SIZE
    config = front_end.DeepSpeedTransformerConfig(
        *sizes, dropout, dropout, 1, 0.02, fp16=mask.dtype == torch.float16, pre_layer_norm=False
    )
    vars(front_end)["transformer_cuda_module"] = module
    layer = front_end.DeepSpeedTransformerLayer(config).to(weights[0])
    # In the order of torch's parameters.
    names = [
        part + kind
        for part in ("attn_qkv", "attn_o", "inter_", "output_", "attn_n", "norm_")
        for kind in "wb"
    ]
    layer.load_state_dict(dict(zip(names, weights, strict=True)))

    def forward(input: Tensor) -> Any:
        vars(front_end)["transformer_cuda_module"] = module
        return layer(input, mask[:, None, None])

    return _step(forward, layer)


def _bert_contest(
    modules: dict[str, Any], shape: Shape, dtype: torch.dtype, device: torch.device
) -> Contest:
    torch.manual_seed(0)
    start = torch.nn.TransformerEncoderLayer(shape[2], 1, 4 * shape[2]).to(device, dtype)
    weights, mask = (
        [*start.state_dict().values()],
        torch.zeros(shape[:2], dtype=dtype, device=device),
    )
    makers: dict[str, Callable[..., Callable[..., Tensor]]] = {
        name: functools.partial(_deepspeeds_step, module) for name, module in modules.items()
    }
    entries = {
        name: Entry(make(weights, mask, 0.0), timed=make(weights, mask, _DROPOUT))
        for name, make in (makers | {"torch": _torchs_step}).items()
    }
    formula = _torchs_step([each.double() for each in weights], mask, 0.0)
    options = {"is_short": False, "notes_memory": True}
    return Contest("BERT layer", lambda shape: [shape] * 2, formula, None, entries, **options)


def bert_layer(settings: Settings) -> Results:
    notes: list[str] = []
    for dtype in _contest.first_chosen(settings, "float16", "float32"):
        if modules := _modules(settings, "transformer", notes):
            for shape in _workloads.BERT_LARGE:
                contest = _bert_contest(modules, shape, dtype, settings.gpu.device)
                yield from _contest.run(settings, contest, shape, dtype)
    yield from notes

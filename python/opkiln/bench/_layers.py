"""The norms, softmax and activations beside torch's, Liger's and DeepSpeed's."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opkiln import ops
from opkiln.bench import _contest, _peers
from opkiln.bench._contest import Contest, Entry, Results
from opkiln.bench._settings import Settings
from opkiln.bench._workloads import Shape

_EPS = 1e-5
_DTYPES = "bfloat16", "float16", "float32"
_SMALL = (4, 1024)
_GELU_TANH, _GEGLU, _SWIGLU = 0, 3, 5  # DeepSpeed's codes.

Function = Callable[..., Any]


def _inputs(matrices: int, vectors: int) -> Callable[[Shape], Sequence[Shape]]:
    return lambda shape: [shape] * matrices + [shape[-1:]] * vectors


def _contest_of(
    name: str, matrices: int, vectors: int, passes: int, formula: Function, ours: Function
) -> Contest:
    """`formula` is also torch's entry."""
    entries = {
        "opkiln.ops": Entry(ours),
        "torch": Entry(formula),
        "torch.compile": _contest.compiled(formula),
    }
    return Contest(name, _inputs(matrices, vectors), formula, lambda size: passes * size, entries)


def _with_liger(
    contest: Contest, notes: list[str], module: str, name: str, *rest: object
) -> Contest:
    """`rest` follows the inputs in the call of Liger's function."""
    if _peers.is_importable("liger_kernel", "Liger", notes):
        function = getattr(importlib.import_module(f"liger_kernel.ops.{module}"), name).apply
        contest.entries["Liger"] = Entry(lambda *inputs: function(*inputs, *rest))
    return contest


def _rms_norm(notes: list[str]) -> Contest:
    def through(rms_norm: Function) -> Function:
        return lambda x, w: rms_norm(x, w.shape, w, _EPS)

    contest = _contest_of("RMSNorm", 1, 1, 2, through(functional.rms_norm), through(ops.rms_norm))
    # By default, its backward pass would overwrite the gradient that it is given.
    return _with_liger(
        contest, notes, "rms_norm", "LigerRMSNormFunction", _EPS, 0.0, "llama", False
    )


def _layer_norm(notes: list[str]) -> Contest:
    def through(layer_norm: Function) -> Function:
        return lambda x, w, b: layer_norm(x, w.shape, w, b, _EPS)

    functions = through(functional.layer_norm), through(ops.layer_norm)
    contest = _contest_of("LayerNorm", 1, 2, 2, *functions)
    return _with_liger(contest, notes, "layer_norm", "LigerLayerNormFunction", _EPS)


def _add_rms_norm(notes: list[str]) -> Contest:
    def formula(x: Tensor, residual: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return functional.rms_norm(total, w.shape, w, _EPS), total

    contest = _contest_of(
        "add+RMSNorm", 2, 1, 4, formula, lambda x, r, w: ops.add_rms_norm(x, r, w.shape, w, _EPS)
    )
    return _with_liger(contest, notes, "fused_add_rms_norm", "LigerFusedAddRMSNormFunction", _EPS)


def _softmax(notes: list[str]) -> Contest:
    functions = (lambda x: functional.softmax(x, -1)), (lambda x: ops.softmax(x, -1))
    contest = _contest_of("softmax", 1, 0, 2, *functions)
    return _with_liger(contest, notes, "softmax", "LigerSoftmaxFunction")


def _bias_gelu(activation: str) -> Contest:
    approximate = "tanh" if activation == "gelu_tanh" else "none"
    return _contest_of(
        f"bias+{activation}",
        *(1, 1, 2),
        lambda x, bias: functional.gelu(x + bias, approximate=approximate),
        lambda x, bias: ops.bias_activation(x, bias, activation),
    )


def _swiglu(notes: list[str]) -> Contest:
    contest = _contest_of("SwiGLU", 2, 0, 3, lambda g, up: functional.silu(g) * up, ops.swiglu)
    return _with_liger(contest, notes, "swiglu", "LigerSiLUMulFunction")


def _geglu(notes: list[str]) -> Contest:
    contest = _contest_of(
        "GeGLU",
        *(2, 0, 3),
        lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
        lambda gate, up: ops.geglu(gate, up, "tanh"),
    )
    return _with_liger(contest, notes, "geglu", "LigerGELUMulFunction")


def _into_new_tensors(function: Function, outputs: int, *rest: object) -> Entry:
    """For a function of DeepSpeed's, which writes its first arguments."""

    def call(*tensors: Tensor) -> Sequence[Tensor]:
        function(*tensors, *rest)
        return tensors[:outputs]

    return Entry(
        call, lambda x, *others: [*(torch.empty_like(x) for _ in range(outputs)), x, *others]
    )


def norms(settings: Settings) -> Results:
    notes: list[str] = []
    modules = _peers.modules(settings, "inference_core_ops", notes)
    for contest, function, outputs in (
        (_rms_norm(notes), "rms_norm", 1),
        (_layer_norm(notes), "layer_norm", 1),
        (_add_rms_norm(notes), "rms_pre_norm", 2),
    ):
        for name, module in modules.items():
            contest.entries[name] = _into_new_tensors(getattr(module, function), outputs, _EPS)
        yield from _contest.on_each_matrix(settings, contest, *_DTYPES)
    yield from notes


def softmax(settings: Settings) -> Results:
    notes: list[str] = []
    yield from _contest.on_each_matrix(settings, _softmax(notes), *_DTYPES)
    yield from notes


def _in_place(module: Any) -> Entry:
    def call(x: Tensor, bias: Tensor) -> Tensor:
        module.bias_activation(x, bias, _GELU_TANH)
        return x

    return Entry(call, lambda x, bias: (x.clone(), bias))


def _interleaved(module: Any, code: int) -> Entry:
    def prepare(gate: Tensor, up: Tensor) -> Sequence[Tensor]:
        return torch.empty_like(gate), torch.stack([gate, up], dim=-1).flatten(-2)

    return _into_new_tensors(module.gated_activation, 1, None, code)._replace(prepare=prepare)


def activations(settings: Settings) -> Results:
    notes: list[str] = []
    with_tanh, swiglu, geglu = _bias_gelu("gelu_tanh"), _swiglu(notes), _geglu(notes)
    for name, module in _peers.modules(settings, "inference_core_ops", notes).items():
        with_tanh.entries[name] = _in_place(module)
        swiglu.entries[name] = _interleaved(module, _SWIGLU)
        geglu.entries[name] = _interleaved(module, _GEGLU)
    for contest in (_bias_gelu("gelu"), with_tanh, swiglu, geglu):
        yield from _contest.on_each_matrix(settings, contest, *_DTYPES)
    yield from notes


def backward(settings: Settings) -> Results:
    notes: list[str] = []
    for contest in (_rms_norm(notes), _layer_norm(notes)):
        both_ways = _contest.with_backward(contest, lambda size: 5 * size)
        yield from _contest.on_each_matrix(settings, both_ways, *_DTYPES)
    yield from notes


def small_calls(settings: Settings) -> Results:
    """These take as long as the host does."""
    notes: list[str] = []
    contests = [make(notes) for make in (_rms_norm, _layer_norm, _softmax, _swiglu)]
    for contest in (*contests, _bias_gelu("gelu")):
        del contest.entries["torch.compile"]
        for dtype in _contest.first_chosen(settings, *_DTYPES):
            small = contest._replace(bytes_per_element=None)
            yield from _contest.run(settings, small, _SMALL, dtype)
    yield from notes


def spatial(settings: Settings) -> Results:
    notes: list[str] = []

    def formula(x: Tensor, other: Tensor, bias: Tensor) -> Tensor:
        return x + bias + other

    entries = {
        name: Entry(module.nhwc_bias_add_add, lambda x, other, bias: (x[None], bias, other[None]))
        for name, module in _peers.modules(settings, "spatial_inference", notes).items()
    }
    entries["torch"] = Entry(formula)
    contest = Contest("bias+add", _inputs(2, 1), formula, lambda size: 3 * size, entries)
    yield from _contest.on_each_matrix(settings, contest, "float16")
    yield from notes

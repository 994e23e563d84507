"""Logits that a fused loss never made, which are computed if someone reads them.

They are an output of autograd from the start, so the hooks of ZeRO, FSDP and DDP find them as they
would real ones, and a gradient through them reaches the head.
"""

import dataclasses
import functools
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_map_only

from opkiln import _placement
from opkiln._replacing.modules import owner_of

_aten = torch.ops.aten
_SAMPLED_ROWS = 64
_BYPASSED = (
    "opkiln's fused loss does not pass its gradient through the logits. For logits that it does, "
    "give the model's lm_head any forward hook."
)


def capped(logits: Tensor, softcap: float | None) -> Tensor:
    return logits if softcap is None else torch.tanh(logits / softcap) * softcap


def _logits(tensors: list[Any], dtype: torch.dtype, softcap: float | None) -> Tensor:
    with torch.autocast(tensors[0].device.type, enabled=False):
        layer: Any = [None if each is None else each.to(dtype) for each in tensors]
        return capped(functional.linear(*layer), softcap)


def _versions(tensors: list[Any]) -> list[int]:
    return [it._version for it in tensors if it is not None and not it.is_inference()]


class _Recipe:
    """The head's input, weight and bias, as they were when the loss was computed."""

    def __init__(self, tensors: list[Any], dtype: torch.dtype, softcap: float | None) -> None:
        self._tensors = [None if each is None else each.detach() for each in tensors]
        self._dtype, self._softcap, self._versions = dtype, softcap, _versions(self._tensors)
        self._sample = self._some_rows().clone()

    def _some_rows(self) -> Any:
        """A write through `.data` leaves the version alone, so only the values can show it."""
        weight: Any = self._tensors[1]
        return weight[:: max(1, len(weight) // _SAMPLED_ROWS)].to(self._dtype)

    def _has_changed(self) -> bool:
        if _versions(self._tensors) != self._versions:
            return True
        place = _placement.placement(self._sample)
        if place is not None and place.device.driver.is_capturing(place.ordinal, place.stream):
            return False
        return not torch.allclose(self._some_rows(), self._sample, 0, 0, equal_nan=True)

    def keep_weights(self) -> None:
        """Copies the weights, which are about to change. They are smaller than the logits."""
        if _versions(self._tensors) == self._versions:
            weights = self._tensors[1:]
            self._tensors[1:] = [
                it if it is None else it.to(self._dtype, copy=True) for it in weights
            ]
            self._versions = _versions(self._tensors)

    def logits(self) -> Tensor:
        if self._has_changed():
            raise RuntimeError(
                "opkiln computes these logits when they are first read, and the head's weights or "
                "its input have since been changed in place. Read them before that change."
            )
        return _logits(self._tensors, self._dtype, self._softcap)


# The recipes whose weights an optimizer may yet update. Most are dropped before it does.
_EXPOSED: weakref.WeakSet[_Recipe] = weakref.WeakSet()


@functools.cache
def _watch_optimizers() -> None:
    def before_step(*_: object) -> None:
        while not torch.compiler.is_compiling() and _EXPOSED:
            _EXPOSED.pop().keep_weights()

    register_optimizer_step_pre_hook(before_step)


@dataclasses.dataclass
class _Storage:
    """What a tensor shares with its aliases: a recipe at first, and then its values."""

    content: _Recipe | Tensor


class LazyLogits(Tensor):
    _storage: _Storage
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, storage: _Storage, shape: Any, dtype: Any, device: Any) -> "LazyLogits":
        logits: LazyLogits = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        logits._storage = storage
        return logits

    def _values(self) -> Tensor:
        if isinstance(content := self._storage.content, _Recipe):
            with torch.inference_mode(self.is_inference()):  # A view must be of its base's kind.
                content = self._storage.content = content.logits().to(self.device, self.dtype)
        return content

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """A model's wrappers detach, clone, widen and move its outputs, and never read them."""
        kwargs, first = kwargs or {}, args[0]
        if function in (_aten.detach.default, _aten.alias.default):
            with torch.inference_mode(first.is_inference()):
                return cls(first._storage, first.shape, first.dtype, first.device)
        if torch.Tag.inplace_view in function.tags and isinstance(first, cls):
            raise RuntimeError(f"{function} would reshape lazy logits; use the form without `_`.")
        if function in (_aten.clone.default, _aten._to_copy.default):
            dtype, device = kwargs.get("dtype") or first.dtype, kwargs.get("device") or first.device
            recipe, is_exact = first._storage.content, dtype in (first.dtype, torch.float32)
            if isinstance(recipe, _Recipe) and is_exact and device.type == first.device.type:
                return cls(_Storage(recipe), first.shape, dtype, device)
        args, kwargs = tree_map_only(LazyLogits, LazyLogits._values, (args, kwargs))
        return function(*args, **kwargs)

    def retain_grad(self) -> None:
        warnings.warn(_BYPASSED, stacklevel=2)
        super().retain_grad()

    def register_hook(self, hook: Any) -> Any:
        """The wrappers of a model hook all its outputs, and need only one of those to fire."""
        if not owner_of(getattr(hook, "func", hook)).startswith(("deepspeed.", "torch.")):
            warnings.warn(_BYPASSED, stacklevel=2)
        return super().register_hook(hook)  # type: ignore[no-untyped-call]

    def _as_plain(self) -> Tensor:
        return self._values().detach().requires_grad_(self.requires_grad)


def _on_values(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self._as_plain(), name)(*args, **kwargs)


# These read a tensor's memory without going through the dispatcher.
for _name in [
    "data_ptr",
    "untyped_storage",
    "tolist",
    "numpy",
    "__deepcopy__",
    "__dlpack__",
    "__reduce_ex__",
]:
    setattr(LazyLogits, _name, _on_values(_name))
setattr(LazyLogits, "__repr__", _on_values("__repr__"))  # noqa: B010


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Any, is_released: bool, *tensors: Any) -> LazyLogits:
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.options, recipe = options, _Recipe([*tensors], *options)
        if is_released:
            recipe.keep_weights()
        elif any(each is not None and each.requires_grad for each in tensors[1:]):
            _watch_optimizers()
            _EXPOSED.add(recipe)
        hidden, weight, _ = tensors
        shape = *hidden.shape[:-1], weight.size(0)
        return LazyLogits(_Storage(recipe), shape, options[0], hidden.device)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 5
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad[2:], strict=True)
        leaves = [it if it is None else it.detach().requires_grad_(needs) for it, needs in pairs]
        with torch.enable_grad():
            _logits(leaves, *ctx.options).backward(grad)
        return None, None, *[None if each is None else each.grad for each in leaves]


def new(tensors: list[Any], dtype: torch.dtype, softcap: float | None, is_released: bool) -> Tensor:
    """Takes the head's input, weight and bias. `is_released` says that the two will be freed."""
    deferred: Any = _Deferred
    logits: Tensor = deferred.apply((dtype, softcap), is_released, *tensors)
    return logits

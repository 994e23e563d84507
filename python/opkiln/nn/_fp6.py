"""A linear layer with 6-bit weights, and the conversion of a model."""

import collections
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from opkiln._core import checks, custom_op
from opkiln.ops import _fp6
from opkiln.ops._fp6 import PACKING_VERSION, codes_shape, pack

Model = TypeVar("Model", bound=torch.nn.Module)


class FP6Linear(torch.nn.Module):
    """`torch.nn.Linear` with fixed E3M2 weights, and a scale for each output channel.

    The constructor takes `Linear`'s arguments, and gives zeros to load a state dict into.
    """

    codes: Tensor
    scales: Tensor  # The bits of float32, which `.half()` would otherwise round.
    packing: Tensor  # Its version, and `in_features`, which the padded codes do not tell.

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, count in (("in_features", in_features), ("out_features", out_features)):
            if not 0 < count < 2**31:
                raise ValueError(f"{name} must be from 1 to 2^31 - 1, not {count}.")
        self.in_features, self.out_features = in_features, out_features
        shape = codes_shape(out_features, in_features)
        self.register_buffer("codes", torch.zeros(shape, dtype=torch.int32, device=device))
        self.register_buffer("scales", self.codes.new_zeros(out_features))
        self.register_buffer("packing", self.codes.new_tensor([PACKING_VERSION, in_features]))
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.bias = torch.nn.Parameter(zeros) if bias else None

    @classmethod
    def from_linear(cls, linear: torch.nn.Module) -> "FP6Linear":
        """Packs the weights of a `torch.nn.Linear` or of transformers' `Conv1D`, where they are."""
        if not (isinstance(linear, torch.nn.Linear) or _is_conv1d(linear)):
            raise TypeError(f"linear must be a torch.nn.Linear, not {type(linear).__name__}.")
        if reason := _why_not_plain(linear):
            raise ValueError(f"linear cannot be packed, as it {reason}.")
        source: Any = linear
        weight, bias = source.weight.t() if _is_conv1d(linear) else source.weight, source.bias
        checks.check("linear's weight", weight)
        layer = cls(weight.size(1), weight.size(0), bias=False, device=weight.device)
        if not weight.is_meta:
            layer.codes, scales = pack(weight)
            layer.scales = scales.view(torch.int32)
        if bias is not None:
            layer.bias = torch.nn.Parameter(bias.detach().clone(), bias.requires_grad)
        return layer.train(linear.training)

    def dequantize(self, *, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns the weights that the codes stand for, as `[out_features, in_features]`."""
        return _fp6.decode(self.codes, self.scales, self.in_features, dtype)

    def forward(self, input: Tensor) -> Tensor:
        buffers: Any = self._buffers  # As attributes, each would take a microsecond.
        return _fp6.linear(input, buffers["codes"], buffers["scales"], self.bias, self.in_features)

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(
                "FP6Linear has no weight, but dequantize() gives it. If the model reads a layer's "
                "weight itself, name that layer in convert_to_fp6's `skip`."
            )
        return super().__getattr__(name)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *others: Any) -> None:
        packing = state.get(f"{prefix}packing")
        if packing is not None and not packing.is_meta:
            version, *sizes = packing.tolist()
            if version > PACKING_VERSION:
                raise ValueError(
                    f"{prefix}codes has version {version} of the packing, and this opkiln reads "
                    f"{PACKING_VERSION}; install a newer one."
                )
            if sizes != [self.in_features]:
                raise ValueError(f"{prefix}codes has {sizes[0]} features, not {self.in_features}.")
        for name in (f"{prefix}codes", f"{prefix}scales"):
            if name in state:  # Loading would convert it in silence.
                checks.check(name, state[name], [torch.int32])
        super()._load_from_state_dict(state, prefix, *others)


FP6Linear.__module__ = "opkiln.nn"  # Pickled models name it by this.


def _is_conv1d(module: torch.nn.Module) -> bool:
    kind = type(module)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def _why_not_plain(linear: Any) -> str | None:
    if linear._forward_pre_hooks or linear._forward_hooks or "forward" in vars(linear):
        return "has hooks, which would be lost"
    if type(linear.weight) not in custom_op.PLAIN_TYPES or linear.weight.dim() != 2:
        return "has a weight that is sharded or quantized already"
    return None


def convert_to_fp6(model: Model, *, skip: Collection[str] = ()) -> Model:
    """Puts an `FP6Linear` in place of each linear layer within `model`, and returns `model`.

    It leaves subclasses of `Linear`, layers with hooks, those whose weight is shared, sharded or
    quantized, and those of `torch.nn.TransformerEncoderLayer`, which reads their weights itself.
    If it fails, nothing has changed.

    Args:
        model: On any device. On the meta device, this prepares it for a converted state dict.
        skip: Names of modules to leave, with all that is in them, as `named_modules` gives them.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    if isinstance(skip, str) or (unknown := set(skip) - modules.keys()):
        wrong = repr(skip) if isinstance(skip, str) else sorted(unknown)
        raise ValueError(f"skip must be a list of names from model.named_modules(), not {wrong}.")
    if type(model) is torch.nn.Linear or _is_conv1d(model):
        raise TypeError("A model cannot be replaced in place; use FP6Linear.from_linear.")
    owners = collections.Counter(p for each in model.modules() for p in each.parameters(False))
    kept = {inner for name in skip for inner in modules[name].modules()}
    for each in model.modules():
        if isinstance(each, torch.nn.TransformerEncoderLayer):
            kept.update(each.children())

    converted = {
        each: FP6Linear.from_linear(each)
        for each in model.modules()
        if (type(each) is torch.nn.Linear or _is_conv1d(each))
        and each not in kept
        and not _why_not_plain(each)
        and all(owners[p] == 1 for p in each.parameters(False))
    }
    for name, each in modules.items():
        if each in converted:
            parent, _, attribute = name.rpartition(".")
            setattr(modules[parent], attribute, converted[each])
    return model

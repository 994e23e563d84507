"""A linear layer with 6-bit weights."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor

from opkiln._core import checks, routing, scalars
from opkiln.nn import _packing_record, _saving
from opkiln.ops import _fp6
from opkiln.ops._fp6 import PACKING_VERSION, codes_shape, pack

BUFFERS = "packing", "codes", "scales"


class FP6Linear(torch.nn.Module):
    """A linear layer with frozen 6-bit float (E3M2) weights, and a scale for each output channel.

        weight[c, f] = code[c, f] * scale[c]
        output = input @ weight^T + bias

    The constructor takes the arguments of `torch.nn.Linear` and fills the layer with zeros, ready
    for a state dict to be loaded. `from_linear` packs a trained layer. There is no `weight`
    attribute; `dequantize` gives the weights. docs/quantization.md describes the stored form.

    `load_state_dict` raises `ValueError` if the saved layer has another `in_features` or a packing
    that this release does not read, and `TypeError` if its `codes` or `scales` are not int32.
    Averaging the buffers, as `AveragedModel(use_buffers=True)` does, raises `TypeError`.

    Args:
        in_features: The size of the input's last dimension, from 1 to 2^31 - 1.
        out_features: The size of the output's last dimension, from 1 to 2^31 - 1.
        bias: Whether the layer has a trainable `bias` of shape `[out_features]`.
        device: Where to create the buffers and the bias.
        dtype: The dtype of the bias. The buffers are int32, and no cast of the module changes them.

    Raises:
        TypeError: `in_features` or `out_features` is not an integer.
        ValueError: `in_features` or `out_features` is out of range.
    """

    codes: Tensor
    scales: Tensor  # The bits of float32 scales, held as int32 so that `.half()` cannot round them.
    packing: Tensor  # The packing's version, and `in_features`, which the padded codes hide.

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        in_features = scalars.integer("in_features", in_features)
        out_features = scalars.integer("out_features", out_features)
        for name, count in (("in_features", in_features), ("out_features", out_features)):
            if not 0 < count < 2**31:
                raise ValueError(f"{name} must be from 1 to 2^31 - 1, not {count}.")
        self.in_features, self.out_features = in_features, out_features
        packing = torch.tensor([PACKING_VERSION, in_features], dtype=torch.int32, device=device)
        # It comes first, so that it stops a loop over the buffers before the codes are harmed.
        self.register_buffer("packing", _packing_record.guarded(packing))
        shape = codes_shape(out_features, in_features)
        self.register_buffer("codes", torch.zeros(shape, dtype=torch.int32, device=device))
        self.register_buffer("scales", self.codes.new_zeros(out_features))
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.bias = torch.nn.Parameter(zeros) if bias else None
        _saving.recognize(FP6Linear)

    @classmethod
    def from_linear(cls, linear: torch.nn.Module) -> "FP6Linear":
        """Quantizes a layer's weights, on the device where they are. This is a class method.

            scale[c] = max(abs(weight[c, :])) / 28
            code[c, f] = the E3M2 value that is nearest to weight[c, f] / scale[c]

        Args:
            linear: A `torch.nn.Linear`, or a `Conv1D` of transformers, with float32, float16 or
                bfloat16 weights. It is not changed. One on the meta device gives a layer on the
                meta device.

        Returns:
            A new `FP6Linear` with a copy of the bias, in the training mode of `linear`.

        Raises:
            TypeError: `linear` is another kind of module, or its weight has another dtype.
            ValueError: `linear` has forward hooks or a replaced `forward`, which would be lost, or
                its weight is empty, sharded or quantized already.
        """
        if not (isinstance(linear, torch.nn.Linear) or is_conv1d(linear)):
            raise TypeError(f"linear must be a torch.nn.Linear, not {type(linear).__name__}.")
        if reason := why_not_plain(linear):
            raise ValueError(f"linear cannot be packed, as it {reason}.")
        weight, bias = weight_of(linear), cast(Tensor | None, linear.bias)
        checks.check("linear's weight", weight)
        layer = cls(weight.size(1), weight.size(0), bias=False, device=weight.device)
        if not weight.is_meta:
            layer.codes, scales = pack(weight)
            layer.scales = scales.view(torch.int32)
        if bias is not None:
            layer.bias = torch.nn.Parameter(bias.detach().clone(), bias.requires_grad)
        return layer.train(linear.training)

    def dequantize(self, *, dtype: torch.dtype = torch.float32) -> Tensor:
        """Decodes the weights: `code[c, f] * scale[c]`.

        Args:
            dtype: The floating-point dtype of the result.

        Returns:
            A new tensor `[out_features, in_features]` on the device of the layer.

        Raises:
            TypeError: `dtype` is not a floating-point dtype.
            ValueError: The buffers are on different devices, or their storage was freed.
        """
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype must be a floating-point torch.dtype, not {dtype!r}.")
        return _fp6.decode(self.codes, self.scales, self.in_features, dtype)

    def forward(self, input: Tensor) -> Tensor:
        """Computes `input @ weight^T + bias`. Gradients flow to `input` and the bias.

        On a GPU, one kernel decodes and multiplies for up to 64 tokens (rows of `input`). With more
        tokens, and on the CPU, the matrix is decoded for torch's matmul.

        Args:
            input: `[..., in_features]` in float16 or bfloat16, and on the CPU also in float32.
                Autocast converts it to its dtype.

        Returns:
            `[..., out_features]`, in the dtype of `input` or in autocast's.

        Raises:
            TypeError: `input` is not a tensor of the dtypes described, such as a float32 one on a
                GPU.
            ValueError: The last dimension of `input` is not `in_features`, or `input` is on another
                device than the layer.
        """
        buffers: Any = self._buffers  # Looking a buffer up as an attribute takes a microsecond.
        return _fp6.linear(input, buffers["codes"], buffers["scales"], self.bias, self.in_features)

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(
                "FP6Linear has no weight, but dequantize() gives it. If the model reads a layer's "
                "weight itself, name that layer in convert_to_fp6's `skip`."
            )
        return super().__getattr__(name)

    def extra_repr(self) -> str:
        """Describes the layer for `repr`, as `torch.nn.Linear` does.

        Returns:
            Text such as `in_features=64, out_features=10, bias=True`.
        """
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _packing_record.guarded(value) if name == "packing" else value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle holds `packing` as a plain tensor, and one from 0.1.0 holds it last."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._buffers = {"packing": None} | self._buffers
        self.packing = self.packing
        _saving.recognize(FP6Linear)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "FP6Linear":
        """Unlike `to`, `Module.type` casts integers too. The buffers only follow its device."""

        def keeping_bits(tensor: Tensor) -> Tensor:
            if tensor.dtype != torch.int32:
                return fn(tensor)
            result = fn(tensor)
            return result if result.dtype == torch.int32 else tensor.to(result.device)

        super()._apply(keeping_bits, recurse)  # type: ignore[no-untyped-call]
        self.packing = self.packing  # Some functions give back a plain tensor.
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        if getattr(state.get(f"{prefix}weight"), "shape", None) == _saving.DECOY_SHAPE:
            del state[f"{prefix}weight"]  # `state` is torch's copy of the caller's dict.
        for name in (f"{prefix}codes", f"{prefix}scales"):
            if name in state:
                check_bits(name, state[name])
        if (packing := state.get(f"{prefix}packing")) is not None:
            _packing_record.check(prefix, packing, self.in_features)
        super()._load_from_state_dict(state, prefix, *others)


FP6Linear.__module__ = "opkiln.nn"  # Pickled models name it by this.


def check_bits(name: str, tensor: Tensor) -> None:
    """Raises unless saved codes or scales are int32. torch would cast any others in silence."""
    checks.check(name, tensor, None)
    if tensor.dtype != torch.int32:
        raise TypeError(
            f"{name} must be int32, not {tensor.dtype}. It holds packed bits, which casting or "
            "averaging destroys; load the tensor as it was saved."
        )


def is_conv1d(module: torch.nn.Module) -> bool:
    kind = type(module)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def weight_of(linear: Any) -> Tensor:
    """Returns the weight as `[out_features, in_features]`. A `Conv1D` holds its transpose."""
    weight: Tensor = linear.weight
    return weight.t() if is_conv1d(linear) else weight


def why_not_plain(linear: Any) -> str | None:
    if linear._forward_pre_hooks or linear._forward_hooks or "forward" in vars(linear):
        return "has hooks, which would be lost"
    if type(linear.weight) not in routing.PLAIN_TYPES or linear.weight.dim() != 2:
        return "has a weight that is sharded or quantized already"
    return None


def layers_in(model: torch.nn.Module) -> dict[str, FP6Linear]:
    """Returns the FP6 layers by name. A layer that is used twice is there under both names."""
    modules = model.named_modules(remove_duplicate=False)
    return {name: each for name, each in modules if isinstance(each, FP6Linear)}


@contextlib.contextmanager
def placeholder_weights(model: torch.nn.Module) -> Iterator[None]:
    """Gives each FP6 layer a `weight` on the meta device, for an initializer to write in vain."""
    layers = set(layers_in(model).values())
    for layer in layers:
        vars(layer)["weight"] = torch.empty(layer.out_features, layer.in_features, device="meta")
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["weight"]

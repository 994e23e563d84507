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
    """A linear layer with frozen 6-bit float (E3M2) weights, and a scale for each output channel.

        weight[c, f] = code[c, f] * scale[c]
        output = input @ weight^T + bias

    The constructor takes the arguments of `torch.nn.Linear` and fills the layer with zeros, ready
    for a state dict to be loaded. `from_linear` packs a trained layer. There is no `weight`
    attribute; `dequantize` gives the weights. docs/quantization.md describes the stored form.

    `load_state_dict` raises `ValueError` if the saved layer has another `in_features` or a newer
    packing than this release reads, and `TypeError` if its `codes` or `scales` are not int32.

    Args:
        in_features: The size of the input's last dimension, from 1 to 2^31 - 1.
        out_features: The size of the output's last dimension, from 1 to 2^31 - 1.
        bias: Whether the layer has a trainable `bias` of shape `[out_features]`.
        device: Where to create the buffers and the bias.
        dtype: The dtype of the bias. The buffers are int32, so that `half()` leaves them alone.

    Raises:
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
        """Decodes the weights: `code[c, f] * scale[c]`.

        Args:
            dtype: The floating-point dtype of the result.

        Returns:
            A new tensor `[out_features, in_features]` on the device of the layer.

        Raises:
            ValueError: The buffers are on different devices, or their storage was freed.
        """
        return _fp6.decode(self.codes, self.scales, self.in_features, dtype)

    def forward(self, input: Tensor) -> Tensor:
        """Computes `input @ weight^T + bias`. Gradients flow to `input` and the bias.

        On a GPU, one kernel decodes and multiplies for up to 64 tokens (rows of `input`). With more
        tokens, and on the CPU, the whole matrix is decoded for torch's matmul.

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
            if name in state:  # torch would silently cast a tensor of another dtype.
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
    """Replaces the linear layers within a model by `FP6Linear` layers, in place.

    Each `torch.nn.Linear`, and each `Conv1D` of transformers, goes through `FP6Linear.from_linear`.
    If that fails for any layer, the model is unchanged. These layers are left as they are:

    - subclasses of `Linear`, and layers with forward hooks or a replaced `forward`;
    - layers that share a parameter with another module, as a tied output head does;
    - layers whose weight is sharded or quantized already;
    - the feed-forward layers of `torch.nn.TransformerEncoderLayer`, which reads their weights
      itself.

    Args:
        model: A `torch.nn.Module` on the CPU or on GPUs. On the meta device, conversion prepares
            the model for `load_state_dict(state, assign=True)` of a converted state dict.
        skip: Names of modules to leave, with all that is in them, as `named_modules` gives them.
            Name any layer whose `weight` the model reads itself.

    Returns:
        `model` itself.

    Raises:
        TypeError: `model` is itself a linear layer, which cannot be replaced in place, or a weight
            is not float32, float16 or bfloat16.
        ValueError: `skip` is a string or names a module that `model` does not have, or a weight is
            empty.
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

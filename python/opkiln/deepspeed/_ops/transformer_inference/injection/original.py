"""Reads a layer of transformers into a config for its replacement.

Everything comes from the layer itself. The config of the model around it may describe another
tower, or may have been edited since the layer was built.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

from torch import nn

from opkiln._replacing.modules import ACTIVATIONS, class_of, shape_of
from opkiln.deepspeed._ops.transformer_inference.injection import arguments, layouts, parts
from opkiln.deepspeed._ops.transformer_inference.injection.block import Linear, Weights
from opkiln.deepspeed._ops.transformer_inference.injection.fusing import Source, Sources
from opkiln.deepspeed._ops.transformer_inference.injection.parts import RefusalError, part_at
from opkiln.deepspeed._replaced_layer import ATTRIBUTE, ReplacedLayer


def _first(thing: object, *names: str, default: Any = None) -> Any:
    """Returns the first of these attributes that is set, as models and releases differ in names."""
    return next((got for name in names if (got := getattr(thing, name, None)) is not None), default)


def _is_conv1d(linear: nn.Module) -> bool:
    return class_of(linear) == parts.CONV1D


def _outputs(linear: Any) -> int:
    return shape_of(linear.weight)[_is_conv1d(linear)]


@dataclasses.dataclass
class Original:
    name: str  # The layer's path in the model.
    layer: nn.Module
    layout: layouts.Layout
    position: int  # Among the layers that share its parent.

    def at(self, paths: str) -> list[Any]:
        return [part_at(self.layer, path) for path in paths.split()]

    @property
    def attention(self) -> Any:
        return part_at(self.layer, self.layout.attention)

    @property
    def model_config(self) -> Any:
        return getattr(self.attention, "config", None)

    @property
    def head_size(self) -> int:
        return int(_first(self.attention, "head_dim", "attention_head_size", "head_size"))

    @property
    def is_post_norm(self) -> bool:
        return self.layout.is_post_norm or not getattr(self.layer, "do_layer_norm_before", True)

    def check_parts(self) -> None:
        parts.check(self.name, self.layer, self.layout)
        arguments.check_options(self.model_config)
        norms = self.at(self.layout.norms)
        if len({self._norm_options(norm) for norm in norms}) > 1:
            raise RefusalError(f"The norms of {self.name} differ in their type or their eps")
        for paths in (self.layout.qkv, self.layout.mlp_input):
            if len({linear.bias is None for linear in self.at(paths)}) > 1:
                raise RefusalError(f"Only some of {paths.split()} in {self.name} have a bias")

    def check_forward(self) -> None:
        """This is apart from `check_parts`, as the hybrid engine itself sets `forward` later."""
        forward = self.layer.forward
        if getattr(forward, "__func__", None) is not type(self.layer).forward:
            raise RefusalError(
                f"{self.name} has a forward of its own, which an injected layer would not run",
                "remove it (a device_map adds one, and so does a hybrid engine until its train())",
            )

    @staticmethod
    def _norm_options(norm: nn.Module) -> tuple[bool, float | None]:
        return class_of(norm) in parts.RMS_NORMS, _first(norm, "eps", "variance_epsilon")

    def _heads(self) -> tuple[int, int]:
        """Counts the query heads and KV heads by their weights, as some may have been pruned."""
        widths = [_outputs(linear) for linear in self.at(self.layout.qkv)]
        queries, keys, _ = widths if len(widths) == 3 else [widths[0] // 3] * 3
        return queries // self.head_size, keys // self.head_size

    def _scale(self, index: int) -> float:
        attention = self.attention
        if (scale := _first(attention, "scaling", "scale")) is not None:
            return float(scale)
        if type(attention).__name__ == "GPTNeoSelfAttention":
            return 1.0
        usual = 1 / math.sqrt(self.head_size)
        if not self._is_eager:  # Under transformers 4, GPT-2's other paths ignore its options.
            return usual
        divisor = index + 1 if getattr(attention, "scale_attn_by_inverse_layer_idx", False) else 1
        return (usual if getattr(attention, "scale_attn_weights", True) else 1.0) / divisor

    @property
    def _is_eager(self) -> bool:
        return getattr(self.model_config, "_attn_implementation", None) in (None, "eager")

    @property
    def _rope_base(self) -> float:
        """Only a layer that is given no RoPE tables needs this."""
        base = _first(self.model_config, "rope_theta", "rotary_emb_base", default=10_000)
        return float(
            _first(self.model_config, "rope_parameters", default={}).get("rope_theta", base)
        )

    def _describe(self) -> ReplacedLayer:
        attention, activation = self.attention, part_at(self.layer, self.layout.activation)
        index = _first(attention, "layer_idx", "layer_id", default=self.position)
        return ReplacedLayer(
            parameters=arguments.parameters_of(self.layer),
            refused=arguments.refused_by(self.layer, attention),
            layer_index=index,
            scale=self._scale(index),
            is_causal=_first(attention, "is_causal", "is_decoder", default=False),
            is_always_causal=self._is_eager and "bias" in attention._buffers,
            activation=ACTIVATIONS.get(class_of(activation), activation),
        )

    def config(self, **options: Any) -> Any:
        """Returns DeepSpeed's config for the replacement, with `options` for its other fields."""
        from deepspeed.ops.transformer.inference.config import DeepSpeedInferenceConfig
        from deepspeed.utils.types import ActivationFuncType, NormType

        layout, attention = self.layout, self.attention
        heads, key_heads = self._heads()
        is_rms, eps = self._norm_options(self.at(layout.norms)[0])
        mlp_inputs = self.at(layout.mlp_input)
        rotary_dim = _first(attention, "rotary_dim", "rotary_ndims", default=self.head_size)
        holder = part_at(self.layer, layout.attention.partition(".")[0])
        is_local = getattr(holder, "attention_type", None) == "local"
        config = DeepSpeedInferenceConfig(
            hidden_size=_outputs(part_at(self.layer, layout.mlp_output)),
            intermediate_size=_outputs(mlp_inputs[0]),
            heads=heads,
            num_kv=-1 if key_heads == heads else key_heads,
            layer_norm_eps=eps,
            norm_type=NormType.RMSNorm if is_rms else NormType.LayerNorm,
            pre_layer_norm=not self.is_post_norm,
            mlp_after_attn=not getattr(self.layer, "use_parallel_residual", layout.is_parallel),
            # This only says whether the MLP is gated. The description has the activation.
            mlp_act_func_type=ActivationFuncType["GATED_SILU" if len(mlp_inputs) > 1 else "GELU"],
            local_attention=is_local,
            window_size=self.model_config.window_size if is_local else 1,
            rotary_dim=rotary_dim if layout.rope else -1,
            rotate_half=layout.rope == "halves",
            rotate_every_two=layout.rope != "halves",
            rope_theta=self._rope_base,
            **options,
        )
        setattr(config, ATTRIBUTE, self._describe())
        config.layer_id = getattr(config, ATTRIBUTE)["layer_index"]
        config.triangular_masking = getattr(config, ATTRIBUTE)["is_causal"]
        return config

    @functools.cached_property
    def sources(self) -> Sources:
        """For each of the replacement's parameters, those of the original that it is made of."""
        layout, (heads, key_heads) = self.layout, self._heads()
        first_norm, _, second_norm = layout.norms.partition(" ")
        if self.is_post_norm:  # DeepSpeed keeps the norm that follows the attention in the MLP.
            first_norm, second_norm = second_norm, first_norm
        qkv = tuple(count * self.head_size for count in (heads, key_heads, key_heads))
        inner = tuple(map(_outputs, self.at(layout.mlp_input)))
        owners = {
            "norm_": (first_norm, ()),
            "attention.attn_qkv": (layout.qkv, qkv),
            "attention.attn_o": (layout.attention_output, ()),
            "mlp.attn_n": (second_norm, ()),
            "mlp.inter_": (layout.mlp_input, inner),
            "mlp.output_": (layout.mlp_output, ()),
        }
        return {
            stem + kind[0]: Source(
                names=[f"{path}.{kind}" for path in paths.split()],
                is_transposed=kind == "weight" and type(self.at(paths)[0]) is nn.Linear,
                widths=widths,
                interleaved_heads=heads if layout.is_qkv_by_head and widths is qkv else 0,
            )
            for stem, (paths, widths) in owners.items()
            for kind in ("weight", "bias")
            if paths and getattr(self.at(paths)[0], kind, None) is not None
        }

    def weights(self) -> Weights:
        """Returns the layer's own parameters, unfused."""

        def linears(paths: str) -> list[Linear]:
            return [(part.weight, part.bias, _is_conv1d(part)) for part in self.at(paths)]

        layout = self.layout
        first_norm, *second_norm = [
            (part.weight, getattr(part, "bias", None)) for part in self.at(layout.norms)
        ]
        return Weights(
            first_norm,
            linears(layout.qkv),
            linears(layout.attention_output)[0],
            second_norm[0] if second_norm else (None, None),
            linears(layout.mlp_input),
            linears(layout.mlp_output)[0],
            interleaved_heads=self._heads()[0] if layout.is_qkv_by_head else 0,
        )


def find(model: nn.Module) -> Iterator[Original]:
    """Yields the layers of known classes. One that is used twice comes once for each place."""
    for name, parent in model.named_modules(remove_duplicate=False):
        for position, (key, child) in enumerate(parent._modules.items()):
            if child is not None and (layout := layouts.LAYOUTS.get(class_of(child))):
                yield Original(f"{name}.{key}".lstrip("."), child, layout, position)

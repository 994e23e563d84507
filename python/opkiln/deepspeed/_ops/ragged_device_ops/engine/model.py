"""Mends DeepSpeed's class for each model, through a subclass of the same name.

DeepSpeed's forward passes stay. What changes is the modules that they call, which ignore a config's
window, epsilon, head size and scaled RoPE.
"""

import functools
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from deepspeed.inference.v2 import inference_utils
from deepspeed.inference.v2.kernels import ragged_ops
from deepspeed.inference.v2.model_implementations import sharding
from deepspeed.inference.v2.modules import configs, heuristics
from torch import Tensor

from opkiln._core.checks import ALIGNMENT
from opkiln.deepspeed._ops.ragged_device_ops.engine import families, rope
from opkiln.deepspeed._ops.ragged_device_ops.engine.attention import Attention, Layer
from opkiln.ops import _activation, _flash, _ragged

_IS_A_MODEL = re.compile(r"deepspeed\.inference\.v2\.model_implementations\.\w+\.model").fullmatch
_SHARD_GRANULARITY = 32

if TYPE_CHECKING:
    _DeepSpeedsModel = Any
else:
    _DeepSpeedsModel = object


def _dtype_name(config: Any) -> str:
    return str(getattr(config, "dtype", None) or config.torch_dtype).removeprefix("torch.")


def _exact_gelu(activation: Tensor, bias: Tensor | None = None) -> None:
    _activation.activate_in_place("gelu", activation, bias)


class Mended(_DeepSpeedsModel):  # type: ignore[misc]
    family: families.Family

    def __init__(self, config: Any, engine_config: Any, base_mp_group: Any) -> None:
        self._config = config
        shards = engine_config.tensor_parallel.tp_size
        if reasons := [*families.objections(self.family, config), *self._misfits(shards)]:
            raise ValueError(
                f"FastGen cannot run this {config.model_type} model: {'; '.join(reasons)}."
            )
        self._rope = rope.of_config(config) if self.family.has_rope else None
        config.max_seq_length = self.max_sequence_length  # MII ends its requests there.
        super().__init__(config, engine_config, base_mp_group)
        if self.family.epsilon:
            in_layers = [each for each in vars(self.norm).values() if hasattr(each, "epsilon")]
            assert in_layers, f"{type(self.norm).__name__} has no kernel with an epsilon."
            for kernel in (*in_layers, self.unembed._norm):
                kernel.epsilon = getattr(config, self.family.epsilon)
        if getattr(config, self.family.activation) == families.EXACT_GELU:
            self.mlp_1._act_fn = _exact_gelu  # DeepSpeed's GELU is the approximation with tanh.

    def _misfits(self, shards: int) -> Iterator[str]:
        """Yields each size or dtype that the kernels, or DeepSpeed's sharding, cannot take."""
        if (dtype := _dtype_name(self._config)) not in ("float16", "bfloat16"):
            yield (
                f"its dtype is {dtype}, and must be float16 or bfloat16 (set that in config.json, "
                "and the weights are converted as they load)"
            )
        if self.model_dim % ALIGNMENT:
            yield f"hidden_size is {self.model_dim}, and must be a multiple of 8"
        if self.head_size % ALIGNMENT or self.head_size > _flash.MAX_HEAD_SIZE:
            yield f"its head size is {self.head_size}, and must be a multiple of 8 up to 256"
        least = _SHARD_GRANULARITY * shards
        for width in {self.intermediate_dim, getattr(self._config, "moe_intermediate_size", least)}:
            if width % _SHARD_GRANULARITY or width < least:
                yield f"an MLP's width is {width}, and must be a multiple of 32, from {least} up"
        if self.vocab_size % shards:
            yield f"vocab_size is {self.vocab_size}, and must be a multiple of tp_size, {shards}"

    @functools.cached_property
    def activation_dtype(self) -> Any:
        """The config's. DeepSpeed runs every Qwen in float16, which a bfloat16 one may overflow."""
        return inference_utils.DtypeEnum(_dtype_name(self._config))

    @property
    def head_size(self) -> int:
        return int(getattr(self._config, "head_dim", None) or self.model_dim // self.n_heads)

    @property
    def mlp_activation_fn(self) -> Any:
        return self.family.activations[getattr(self._config, self.family.activation)]

    @functools.cached_property
    def max_sequence_length(self) -> int:
        positions = self._config.max_position_embeddings
        wanted: int = getattr(self._config, "max_seq_length", positions)
        return min(wanted, (self._rope.most_tokens or wanted) if self._rope else positions)

    def get_kv_requirements(self, sequence: Any, max_new_tokens: int, max_new_blocks: int) -> Any:
        """Answers the engine's `query`, which must not grant tokens that `put` would refuse."""
        wanted = min(max_new_tokens, self.max_sequence_length - sequence.seen_tokens)
        tokens, blocks = super().get_kv_requirements(sequence, wanted, max_new_blocks)
        return tokens, max(blocks, 0)

    def make_attn_layer(self) -> None:
        qkv = self.qkv.output
        buffer = qkv.new_empty((len(qkv), self.n_heads_q_local * self.head_size))
        rotation = self._rope and _ragged.Rotation(
            self._rope.frequencies.to(buffer.device),  # type: ignore[arg-type]
            self._rope.magnitude,
        )
        is_hybrid = self.family.rotates_only_in_windows and self._config.sliding_window is not None
        layers = [
            Layer(None if is_hybrid and window is None else rotation, window)
            for window in self.family.windows(self._config)
        ]
        page_size = ragged_ops.get_kv_block_size(self.head_size)
        self.attn = Attention(buffer, layers, self.head_size**-0.5, page_size)

    def prepare_batch(self, wrapped_batch: Any) -> None:
        self.attn.build_atoms(wrapped_batch)

    def _forward_attention(self, layer: int, qkv: Tensor, cache: Tensor, batch: Any) -> Tensor:
        """EXAONE's models call this, to choose between two modules by the layer."""
        return self.attn(qkv, cache, batch)

    # DeepSpeed's three methods for the projections assume that the heads are as wide as the model.

    def _linear(self, inputs: int, outputs: int, engine_config: Any = None) -> Any:
        config = configs.DSLinearConfig(
            max_tokens=self._engine_config.state_manager.max_ragged_batch_size,
            in_channels=inputs,
            out_channels=outputs,
            input_dtype=self.activation_dtype,
            output_dtype=self.activation_dtype,
        )
        return heuristics.instantiate_linear(config, engine_config or self._engine_config)

    def make_qkv_layer(self) -> None:
        heads = self.n_heads_q_local + 2 * self.n_heads_kv_local
        self.qkv = self._linear(self.model_dim, heads * self.head_size)

    def make_attn_out_layer(self) -> None:
        self.attn_out = self._linear(self.n_heads_q_local * self.head_size, self.model_dim)

    def transform_attn_out_param(self, param: Tensor) -> Any:
        if param.dim() == 1:
            return super().transform_attn_out_param(param)
        heads = self.tp_size, self.n_heads_q, self.n_heads_kv
        before = sum(sharding.get_local_heads(rank, *heads)[0] for rank in range(self.tp_rank))
        own = param.narrow(1, before * self.head_size, self.n_heads_q_local * self.head_size)
        return self.attn_out.transform_param(own.contiguous())

    def make_shared_expert_gate_layer(self) -> None:
        """Qwen2-MoE's gate is never quantized, and its one column is padded to eight."""
        self.shared_expert_gate = self._linear(self.model_dim, 8, type(self._engine_config)())

    def set_parameters(self, transformer: Any, non_transformer: Any, **flattened: Any) -> None:
        """Makes the weights plain tensors, as a product with a subclass costs the host far more."""
        for container in (*transformer, non_transformer):
            for name in container.annotation_attrs:
                if (weight := getattr(container, name)) is None or weight.aux_attrs:
                    continue
                weight = weight.as_subclass(Tensor)
                if weight.dtype == torch.float16:  # So is any Qwen that DeepSpeed has serialized.
                    weight = weight.to(self.activation_dtype.value)
                setattr(container, name, weight)
        super().set_parameters(transformer, non_transformer, **flattened)


@functools.cache
def mended(kind: type) -> type:
    """Returns the class to build in place of `kind`.

    If that is a user's subclass of one of DeepSpeed's models, its own methods still come first.
    """
    model = next((each for each in kind.__mro__ if _IS_A_MODEL(each.__module__)), None)
    if model is None or issubclass(kind, Mended):
        return kind
    if model.__name__ not in families.FAMILIES:
        raise ValueError(
            f"opkiln does not run FastGen's {model.__name__}, as it has not been compared with "
            "transformers. On an NVIDIA GPU with dskernels, DeepSpeed's own op may: set "
            "OPKILN_DEEPSPEED_SKIP=ragged_device_ops."
        )
    bases = (Mended, kind) if kind is model else (kind, mended(model))
    return type(kind.__name__, bases, {"family": families.FAMILIES[model.__name__]})

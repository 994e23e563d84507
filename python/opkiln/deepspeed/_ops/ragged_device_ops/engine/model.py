"""Mends DeepSpeed's class for each model, through a subclass of the same name.

DeepSpeed's forward passes stay. What changes is the modules that they call, which ignore a config's
window, epsilon, head size and scaled RoPE.
"""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from deepspeed.inference.v2.kernels import ragged_ops
from deepspeed.inference.v2.model_implementations import sharding
from deepspeed.inference.v2.modules import configs, heuristics
from torch import Tensor

from opkiln._core.checks import ALIGNMENT
from opkiln.deepspeed._ops.ragged_device_ops.engine import families, rope
from opkiln.deepspeed._ops.ragged_device_ops.engine.attention import Attention, Layer
from opkiln.ops import _activation, _flash, _ragged

_DEEPSPEEDS = "deepspeed.inference.v2.model_implementations"
_SHARD_GRANULARITY = 32

if TYPE_CHECKING:
    _DeepSpeedsModel = Any
else:
    _DeepSpeedsModel = object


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
        super().__init__(config, engine_config, base_mp_group)
        if self.family.epsilon:
            for kernel in (*vars(self.norm).values(), self.unembed._norm):
                if hasattr(kernel, "epsilon"):
                    kernel.epsilon = getattr(config, self.family.epsilon)
        if getattr(config, self.family.activation) == families.EXACT_GELU:
            self.mlp_1._act_fn = _exact_gelu  # DeepSpeed's GELU is the approximation with tanh.

    def _misfits(self, shards: int) -> Iterator[str]:
        try:
            _ = super().activation_dtype
        except NotImplementedError:
            yield "its dtype must be float16 or bfloat16, so convert it and save it again"
        if self.head_size % ALIGNMENT or self.head_size > _flash.MAX_HEAD_SIZE:
            yield f"its head size is {self.head_size}, and must be a multiple of 8 up to 256"
        if self.intermediate_dim % _SHARD_GRANULARITY:
            yield f"its MLP's width is {self.intermediate_dim}, and must be a multiple of 32"
        if self.vocab_size % shards:
            yield f"vocab_size is {self.vocab_size}, and must be a multiple of tp_size, {shards}"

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

    def _linear(self, inputs: int, outputs: int) -> Any:
        config = configs.DSLinearConfig(
            max_tokens=self._engine_config.state_manager.max_ragged_batch_size,
            in_channels=inputs,
            out_channels=outputs,
            input_dtype=self.activation_dtype,
            output_dtype=self.activation_dtype,
        )
        return heuristics.instantiate_linear(config, self._engine_config)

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

    def set_parameters(self, transformer: Any, non_transformer: Any, **flattened: Any) -> None:
        """A product with DeepSpeed's subclass of Tensor would take the host twice as long."""
        for container in (*transformer, non_transformer):
            for name in container.annotation_attrs:
                if (weight := getattr(container, name)) is not None and not weight.aux_attrs:
                    setattr(container, name, weight.as_subclass(Tensor))
        super().set_parameters(transformer, non_transformer, **flattened)


@functools.cache
def mended(kind: type) -> type:
    """Returns the class to build in place of `kind`. A user's own class stays as it is."""
    if not kind.__module__.startswith(_DEEPSPEEDS):
        return kind
    if kind.__name__ not in families.FAMILIES:
        raise ValueError(
            f"opkiln cannot vouch for FastGen's {kind.__name__}, which it has not compared with "
            "transformers. Set OPKILN_DEEPSPEED_SKIP=ragged_device_ops to use DeepSpeed's own op."
        )
    members = {"family": families.FAMILIES[kind.__name__], "__module__": __name__}
    return type(kind.__name__, (Mended, kind), members)

"""One call of a layer: its attention's arguments, its KV cache, and the quickest way to run it.

The host sets the pace of decoding, and all of this runs for every token and layer. The KV cache
belongs to the caller, so nothing is kept between calls.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opkiln._core import checks, routing
from opkiln._core.plan import Plan
from opkiln._core.planning import planned
from opkiln._core.tensor_spec import TensorSpec
from opkiln.deepspeed._ops.transformer_inference import elementwise
from opkiln.deepspeed._ops.transformer_inference.injection import (
    arguments,
    layer_cache,
    operations,
    weight_shapes,
)
from opkiln.deepspeed._ops.transformer_inference.injection.arguments import Arguments
from opkiln.deepspeed._ops.transformer_inference.injection.block import (
    Block,
    Options,
    Sublayer,
    Weights,
)
from opkiln.deepspeed._ops.transformer_inference.injection.graphs import Graphs
from opkiln.deepspeed._replaced_layer import ReplacedLayer
from opkiln.ops import _decode, _rope
from opkiln.ops._decode import AttentionConfig, KVCache
from opkiln.ops._rope import RopeTables

_RMS_NORM = 3  # This is the value of DeepSpeed's NormType.RMSNorm.

_is_any_autocast_enabled = torch._C._is_any_autocast_enabled

# What `_decode.attend` takes after the QKV.
_Attention = tuple[AttentionConfig, Tensor | None, RopeTables | None, KVCache | None]
Wrapper = Callable[[Sublayer], Sublayer]


def _unwrapped(sublayer: Sublayer) -> Sublayer:
    return sublayer


@planned
def _whole_layer(
    plan: Plan,
    hidden_states: TensorSpec,
    options: Options,
    weights: Weights,
    heads: AttentionConfig,
    attention_mask: TensorSpec | None,
    rotation: RopeTables | None,
    cache: KVCache | None,
) -> Any:
    checks.check("hidden_states", hidden_states)
    weight_shapes.check(hidden_states, options, weights, heads)
    block = Block(options, weights, operations.Planned(plan, options, hidden_states))
    normed = block.start(hidden_states)
    packed = block.qkv(normed)
    packed = packed.view(*hidden_states.shape[:2], packed.size(1))
    context = _decode.plan_attention(plan, packed, heads, attention_mask, rotation, cache)
    return block.finish(hidden_states, normed, block.attention_output(context), block.mlp)


class LayerCall:
    """`group` holds the ranks among which the weights are split. Gradients must be off."""

    def __init__(
        self,
        config: Any,
        replaced: ReplacedLayer,
        weights: Weights,
        given: Arguments,
        group: Any = None,
    ) -> None:
        self._config, self._replaced, self.weights = config, replaced, weights
        self._given, self._group = given, group
        self._cache: KVCache | None = None
        self._starts_cache = False
        function, is_gated = elementwise.activation_of(config.mlp_act_func_type)
        self.options = Options(
            config.pre_layer_norm,
            not config.mlp_after_attn,
            config.norm_type != _RMS_NORM,
            config.epsilon,
            replaced["activation"] or function,
            is_gated,
        )

    def _rotation(self, like: Tensor, tokens: int) -> RopeTables:
        config, tables, positions = self._config, self._given.rope_tables, self._given.positions
        if tables is not None:  # The model's own tables include its RoPE scaling.
            if config.rotate_half:  # These have each angle twice.
                return RopeTables(tables[0], tables[1], tables[0].shape[-1] // 2, False)
            return RopeTables(tables[1], tables[0], tables[0].shape[-1], True)  # Sines come first.
        if positions is None:
            length = tokens if self._cache is None else self._cache.keys.size(2)
            positions = torch.arange(length - tokens, length, device=like.device)[None]
        is_interleaved = not config.rotate_half
        return _rope.tables_at(positions, config.rotary_dim, config.rope_theta, is_interleaved)

    def _attention(self, like: Tensor, packed: tuple[int, ...]) -> _Attention:
        """Makes room in the cache for a QKV of the shape `packed`, in the dtype of `like`."""
        config, given, replaced = self._config, self._given, self._replaced
        heads = AttentionConfig(
            config.heads // config.mp_size,
            (config.num_kv if config.num_kv > 0 else config.heads) // config.mp_size,
            replaced["scale"],
            given.is_causal,
            config.window_size if config.local_attention else None,
        )
        if given.use_cache:
            past = layer_cache.read(given.holder, replaced["layer_index"])
            shape, self._starts_cache = heads.cache_shape_for(packed), past is None
            self._cache = _decode.extend_cache(past, like, shape, config.max_out_tokens)
        has_rope = config.rotary_dim and config.rotary_dim > 0
        return heads, given.mask, self._rotation(like, packed[1]) if has_rope else None, self._cache

    def _attend(self, packed: Tensor) -> Tensor:
        return _decode.attend(packed, *self._attention(packed, packed.shape))

    def _block(self) -> Block:
        do = operations.OpByOp(self.options, self._config.mp_size, self._group)
        return Block(self.options, self.weights, do)

    def op_by_op(
        self, x: Tensor, wrap_attention: Wrapper = _unwrapped, wrap_mlp: Wrapper = _unwrapped
    ) -> Any:
        block = self._block()

        def attention(normed: Tensor) -> Any:
            return block.attention_output(self._attend(block.qkv(normed)))

        attend, mlp = wrap_attention(attention), wrap_mlp(block.mlp)
        normed = block.start(x)
        return block.finish(x, normed, attend(normed), mlp)

    def before_attention(self, x: Tensor) -> tuple[Tensor, Tensor]:
        block = self._block()
        normed = block.start(x)
        return block.qkv(normed), normed

    def attend_into(self, context: Tensor, packed: Tensor) -> None:
        _decode.attend_into(context, packed, *self._attention(packed, packed.shape))

    def after_attention(self, context: Tensor, x: Tensor, normed: Tensor) -> Any:
        block = self._block()
        return block.finish(x, normed, block.attention_output(context), block.mlp)

    def run(self, x: Tensor, graphs: Graphs | None) -> Any:
        """Replays graphs if it can, or else runs the layer as one plan, or else op by op."""
        options, weights = self.options, self.weights
        if not routing.is_unobserved(x, *weights.parts()) or _is_any_autocast_enabled():
            return self.op_by_op(x)
        # A plan knows its arguments by their values, and a group of ranks or a module has none.
        has_plan = self._config.mp_size == 1 and isinstance(options.activation, str)
        if graphs is not None and (graphs.are_asked_for or (has_plan and self._given.use_cache)):
            output = graphs.run(self, x)
            if output is not None:
                return output
        if not has_plan:
            return self.op_by_op(x)
        sequences, tokens, _ = x.shape
        width = 0
        for weight, _, has_inputs_first in weights.qkv:
            width += weight.shape[-has_inputs_first]  # The plan refuses all but a matrix.
        return _whole_layer(x, options, weights, *self._attention(x, (sequences, tokens, width)))

    def result(self, output: Tensor) -> Any:
        """Stores the KV cache, and returns what the original layer would."""
        cache, self._cache, present = self._cache, None, None
        if cache is not None:
            index, limit = self._replaced["layer_index"], self._config.max_out_tokens
            holder = self._given.holder
            present = layer_cache.write(holder, index, cache, limit, self._starts_cache)
        if not arguments.returns_tuple(self._replaced):
            return output
        return (output,) if present is None else (output, present)

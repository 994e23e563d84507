"""The layer that `init_inference` puts in the place of one of transformers'.

It has DeepSpeed's classes, config and parameters. Their constructors are bypassed, as they number
the layers of the whole process, and allocate buffers that all models would share.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from opkiln.deepspeed._ops.transformer_inference.injection import arguments, fusing
from opkiln.deepspeed._ops.transformer_inference.injection.block import Sublayer, Weights
from opkiln.deepspeed._ops.transformer_inference.injection.layer_call import LayerCall
from opkiln.deepspeed._ops.transformer_inference.injection.original import Original
from opkiln.deepspeed._ops.transformer_inference.injection.parts import RefusalError
from opkiln.deepspeed._replaced_layer import ReplacedLayer


def _blank(kind: Any, config: Any) -> Any:
    module = kind.__new__(kind)
    nn.Module.__init__(module)
    module.config = config
    return module


@functools.cache
def _classes() -> Mapping[str, Any]:
    from deepspeed.module_inject import load_checkpoint
    from deepspeed.ops.transformer.inference import ds_attention, ds_mlp

    return {**vars(load_checkpoint), **vars(ds_attention), **vars(ds_mlp)}


def build(original: Original, config: Any, read: Callable[[str], Tensor], group: Any = None) -> Any:
    """`read` gives this rank's value of each parameter, by DeepSpeed's name for it."""
    layer = _blank(_classes()[original.layout.injected_class], config)
    layer.attention = _blank(_classes()["DeepSpeedSelfAttention"], config)
    layer.mlp = _blank(_classes()["DeepSpeedMLP"], config)
    layer.attention.mp_group = layer.mlp.mp_group = group
    layer.attention.num_attention_heads_per_partition = config.heads // config.mp_size
    layer.opkiln_sources = original.sources
    layer.opkiln_model_config = original.model_config
    layer.opkiln_graphs = None
    layer.opkiln_recorder = None  # The id of the hook that collects hidden states, if it is ours.
    for name in fusing.NAMES:
        owner, _, key = name.rpartition(".")
        parameter = None
        if name in original.sources:
            parameter = nn.Parameter(read(name).detach().contiguous(), requires_grad=False)
        layer.get_submodule(owner).register_parameter(key, parameter)
    return layer.train(original.layer.training)


def is_injected(module: nn.Module) -> bool:
    return hasattr(module, "opkiln_sources")


class _Attributes:
    """Stands for a module's dict of parameters, once pruning or the like has taken one out."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __getitem__(self, name: str) -> Any:
        return getattr(self._module, name)


def _gathered(config: Any, own: Any, attention: Any, mlp: Any) -> Weights:
    # DeepSpeed keeps the norm that follows the attention in the MLP, even where it is the first.
    outer, inner = (own["norm_w"], own["norm_b"]), (mlp["attn_nw"], mlp["attn_nb"])
    return Weights(
        outer if config.pre_layer_norm else inner,
        [(attention["attn_qkvw"], attention["attn_qkvb"], True)],
        (attention["attn_ow"], attention["attn_ob"], True),
        inner if config.pre_layer_norm else outer,
        [(mlp["inter_w"], mlp["inter_b"], True)],
        (mlp["output_w"], mlp["output_b"], True),
    )


def _weights(layer: Any, attention: Any, mlp: Any) -> Weights:
    """Reads the parameters from their dicts, as each attribute would take a microsecond."""
    try:
        return _gathered(layer.config, layer._parameters, attention._parameters, mlp._parameters)
    except KeyError:
        return _gathered(layer.config, _Attributes(layer), _Attributes(attention), _Attributes(mlp))


def _sublayer(layer: Any, name: str, kind: str) -> Any:
    sublayer = layer._modules[name]
    if not isinstance(sublayer, _classes()[kind]):
        raise RefusalError(
            f"An injected layer cannot take a {type(sublayer).__name__} as its {name}"
        )
    return sublayer


def _is_hooked(sublayer: nn.Module) -> bool:
    hooks = sublayer._forward_hooks or sublayer._forward_pre_hooks
    return bool(hooks) or "forward" in vars(sublayer)


def _through(sublayer: nn.Module, compute: Sublayer) -> Sublayer:
    """Runs the sublayer's hooks around `compute`, to which its patched `forward` defers."""
    return functools.partial(sublayer, compute=compute) if _is_hooked(sublayer) else compute


def forward(
    layer: Any, replaced: ReplacedLayer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Takes the arguments of the layer that was replaced, and returns what that one would."""
    if torch.is_grad_enabled():
        with torch.no_grad():
            return forward(layer, replaced, args, kwargs)
    given = arguments.read(replaced, args, kwargs)
    if given.use_cache and torch.compiler.is_compiling():
        return _uncompiled(layer, replaced, args, kwargs)
    # transformers attaches its recorder at first use, and so after the hooks that edit the output.
    if layer.opkiln_recorder is not None and len(layer._forward_hooks) > 1:
        layer._forward_hooks.move_to_end(layer.opkiln_recorder)
    input = given.input
    is_prompt = input.shape[1] > 1 or not replaced["is_causal"]
    if is_prompt:
        arguments.check_prompt(layer.opkiln_model_config, given)
    attention = _sublayer(layer, "attention", "DeepSpeedSelfAttention")
    mlp = _sublayer(layer, "mlp", "DeepSpeedMLP")
    weights = _weights(layer, attention, mlp)
    call = LayerCall(layer.config, replaced, weights, given, attention.mp_group)
    dtype, given_dtype = weights.qkv[0][0].dtype, input.dtype
    x = input if given_dtype is dtype else input.to(dtype)
    if _is_hooked(attention) or _is_hooked(mlp):
        wrappers = functools.partial(_through, attention), functools.partial(_through, mlp)
        output = call.op_by_op(x, *wrappers)
    else:
        # A decoder's prompts come in any length, so their graphs would seldom be replayed.
        output = call.run(x, None if is_prompt and replaced["is_causal"] else layer.opkiln_graphs)
    return call.result(output if output.dtype is given_dtype else output.to(given_dtype))


# The compiler cannot follow a KV cache that grows within its storage.
_uncompiled = torch.compiler.disable(forward)

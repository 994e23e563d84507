"""Sends `init_inference`'s kernel injection to opkiln, for the layers of transformers.

DeepSpeed's layer takes the arguments of transformers 4.52, and honours few of a model's options.
Its containers read those from the outermost config, and transpose the original's weights in place.
"""

import contextvars
import functools
import inspect
import sys
from typing import Any

from opkiln.deepspeed import _replaced_layer
from opkiln.deepspeed._hook import serving

OP = "transformer_inference"
# These import `replace_transformer_layer` by name, and may have done so before `enable`.
_IMPORTERS = "deepspeed", "deepspeed.module_inject", "deepspeed.inference.engine"

# The injection that the engine under construction has checked.
_checked: contextvars.ContextVar[Any] = contextvars.ContextVar("injection", default=None)


def _is_ours(model: Any, config: Any) -> bool:
    import torch

    is_asked = config.replace_with_kernel_inject and not config.injection_policy
    return is_asked and isinstance(model, torch.nn.Module) and serving.serves(OP)


def patch_engine(module: Any) -> None:
    kind = module.InferenceEngine
    own_init, own_generate = kind.__init__, kind._generate

    @functools.wraps(own_init)
    def __init__(engine: Any, model: Any, config: Any) -> None:
        if not _is_ours(model, config):
            own_init(engine, model, config)
            return
        from opkiln.deepspeed._ops.transformer_inference.injection.model import Injection

        # The engine casts the model before it injects, so a refusal has to come before the engine.
        index = config.checkpoint and module.SDLoaderFactory.get_sd_loader_json(
            config.checkpoint, None
        )
        injection = Injection(model, config, index)
        token = _checked.set(injection)
        try:
            own_init(engine, model, config)
        finally:
            _checked.reset(token)
        layers = [
            each
            for each in model.modules()
            if isinstance(each, module.DeepSpeedTransformerInference)
        ]
        ours = [each for each in layers if _replaced_layer.of(each.config)]
        engine._opkiln_takes_beams = len(ours) == len(layers)
        # This tells the engine that the layers capture their own graphs. Its graph of the whole
        # model would ignore a change of arguments, and cannot hold transformers' making of masks.
        engine.local_cuda_graph = engine.local_cuda_graph or bool(ours)

    @functools.wraps(own_generate)
    def _generate(engine: Any, *args: Any, **kwargs: Any) -> Any:
        """DeepSpeed refuses beams because its own KV cache cannot be reordered."""
        may_have_beams = "num_beams" in kwargs or "generation_config" in kwargs
        if may_have_beams and getattr(engine, "_opkiln_takes_beams", False):
            return engine.module.generate(*args, **kwargs)
        return own_generate(engine, *args, **kwargs)

    kind.__init__, kind._generate = __init__, _generate


def patch_replacement(module: Any) -> None:
    """Replaces the layers that opkiln knows, and leaves DeepSpeed the others and the saving."""
    own = module.replace_transformer_layer

    @functools.wraps(own)
    def replace_transformer_layer(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(own).bind(*args, **kwargs)
        only, model, index, config = call.args[:4]
        if call.arguments.get("training_mode") or not _is_ours(model, config):
            return own(*args, **kwargs)
        from deepspeed.module_inject.policy import TransformerPolicy

        from opkiln.deepspeed._ops.transformer_inference.injection import summary
        from opkiln.deepspeed._ops.transformer_inference.injection.model import Injection

        injection = _checked.get() or Injection(model, config, index, only)
        replaced = injection.apply(config)
        if injection.loads_weights:
            call.arguments["checkpoint_dict"] = None
            # DeepSpeed's policy for OPT raises for any model with an activation that it lacks.
            TransformerPolicy.hf_model_config = None
        module.container_g = None  # DeepSpeed would load a checkpoint as for the last model.
        result = own(*call.args, **call.kwargs)
        summary.say("kernel injection", model, replaced)
        return result

    for each in (module, *map(sys.modules.get, _IMPORTERS)):
        if getattr(each, "replace_transformer_layer", None) is own:
            vars(each)["replace_transformer_layer"] = replace_transformer_layer


def _patch_sublayer(kind: Any) -> None:
    own = kind.forward

    @functools.wraps(own)
    def forward(sublayer: Any, *args: Any, compute: Any = None, **kwargs: Any) -> Any:
        if compute is None and _replaced_layer.of(sublayer.config):
            raise NotImplementedError(f"Call the whole injected layer, not its {kind.__name__}.")
        return own(sublayer, *args, **kwargs) if compute is None else compute(*args, **kwargs)

    kind.forward = forward


@functools.cache  # An import statement takes microseconds, even when there is nothing to load.
def _injected_layer() -> Any:
    from opkiln.deepspeed._ops.transformer_inference.injection import injected_layer

    return injected_layer


def patch_layer(module: Any) -> None:
    """Sends each layer whose config describes a replaced layer to opkiln's forward pass."""
    kind = module.DeepSpeedTransformerInference
    own = kind.forward

    @functools.wraps(own)
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if (replaced := _replaced_layer.of(layer.config)) is not None:
            return _injected_layer().forward(layer, replaced, args, kwargs)
        if not serving.is_offered(OP):
            return own(layer, *args, **kwargs)
        if any(hasattr(each, "get_seq_length") for each in args[1:4]):
            raise NotImplementedError(
                "This release of transformers passes its cache where DeepSpeed's layer expects "
                "attention_mask, which would be ignored; install transformers 4.52.4."
            )
        from opkiln.deepspeed._ops.transformer_inference import workspace

        with workspace.of_layer(layer, layer.config.max_out_tokens):
            return own(layer, *args, **kwargs)

    kind.forward = forward
    _patch_sublayer(module.DeepSpeedSelfAttention)
    _patch_sublayer(module.DeepSpeedMLP)

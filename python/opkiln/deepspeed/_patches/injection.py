"""Patches kernel injection, so that an injected layer behaves like the layer that it replaced.

DeepSpeed's layer takes the arguments of transformers 4.52, and honours few of the model's options.
Newer releases of transformers order their arguments differently, so DeepSpeed's layer crashes or
mistakes another argument for the mask.
"""

import functools
from typing import Any, cast

from opkiln.deepspeed._hook import serving
from opkiln.deepspeed._patches import replaced_layer
from opkiln.deepspeed._replaced_layer import Replaced

_OP = "transformer_inference"
_REPLACED = "opkiln_replaced"  # The attribute of a layer's config that holds a ReplacedLayer.


def _takes_our_forward(container: Any, config: Any) -> bool:
    """Whether opkiln's forward pass replaces DeepSpeed's for this layer.

    The hybrid engine shares its weights and workspace with the layer, BLOOM and Triton have their
    own attention, and models from outside transformers have their own conventions. Those layers
    keep DeepSpeed's Python, as do int8 ones.
    """
    has_other_parts = config.set_empty_params or config.bigscience_bloom or config.use_triton
    is_of_transformers = type(container.child).__module__.startswith("transformers.")
    is_usual = is_of_transformers and config.dtype.is_floating_point and not has_other_parts
    return is_usual and serving.serves(_OP)


def patch_containers(module: Any) -> None:
    """Makes injection check each original layer, and describe it on the new layer's config."""
    own = module.BaseTransformerContainer.create_ds_model_config

    @functools.wraps(own)
    def create_ds_model_config(container: Any) -> Any:
        config = own(container)
        if _takes_our_forward(container, config):
            replaced_layer.refuse_dropped_options(container)
            setattr(config, _REPLACED, replaced_layer.describe(container))
            replaced_layer.correct(config, container)
        return config

    module.BaseTransformerContainer.create_ds_model_config = create_ds_model_config


def patch_layer(module: Any) -> None:
    """Sends each layer whose config describes a replaced layer to opkiln's forward pass."""
    kind = module.DeepSpeedTransformerInference
    own, own_init = kind.forward, kind.__init__

    @functools.wraps(own_init)
    def __init__(layer: Any, *args: Any, **kwargs: Any) -> None:
        own_init(layer, *args, **kwargs)
        if (
            hasattr(layer.config, _REPLACED)
            and (record := replaced_layer.output_recorder()) is not None
        ):
            record(layer, "hidden_states", 0)

    @functools.wraps(own)
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if (replaced := getattr(layer.config, _REPLACED, None)) is not None:
            from opkiln.deepspeed._ops.transformer_inference import injected_layer

            if isinstance(replaced, Replaced):  # The config was pickled under opkiln 0.1.0.
                replaced = cast(replaced_layer.ReplacedLayer, replaced._asdict())
            return injected_layer.forward(layer, replaced, args, kwargs)
        if any(hasattr(each, "get_seq_length") for each in args[1:4]) and serving.is_offered(_OP):
            raise NotImplementedError(
                "This release of transformers passes its cache where DeepSpeed's layer expects "
                "attention_mask, which would be ignored; install transformers 4.52.4."
            )
        return own(layer, *args, **kwargs)

    kind.__init__, kind.forward = __init__, forward

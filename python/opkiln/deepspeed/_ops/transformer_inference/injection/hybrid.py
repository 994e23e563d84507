"""Generation in the hybrid engine, on the very weights that are being trained.

DeepSpeed's containers would fuse those weights, and so move them out of the buffers that ZeRO
updates. These read them where they are. The layer's own `forward` is always at hand, and runs any
call that opkiln's cannot honour.
"""

import itertools
import operator
import sys
import weakref
from typing import Any

import torch
from torch import Tensor

from opkiln.deepspeed._ops.transformer_inference.injection import (
    arguments,
    graphs,
    layer_cache,
    model,
    original,
    summary,
)
from opkiln.deepspeed._ops.transformer_inference.injection.block import Weights
from opkiln.deepspeed._ops.transformer_inference.injection.comparison import Comparison
from opkiln.deepspeed._ops.transformer_inference.injection.layer_call import LayerCall
from opkiln.deepspeed._ops.transformer_inference.injection.parts import RefusalError
from opkiln.deepspeed._replaced_layer import ATTRIBUTE

_PARAMETERS = operator.attrgetter("_parameters")
_MEMBERS = operator.attrgetter("_modules", "_parameters")
_ATTACHMENTS = operator.attrgetter("_forward_hooks", "_forward_pre_hooks", "__dict__")
_chained = itertools.chain.from_iterable


class Container:
    """One layer, with the methods that the engine calls on DeepSpeed's containers."""

    def __init__(self, layer: original.Original) -> None:
        self._original, self._own_forward = layer, layer.layer.forward
        self.graphs: graphs.Graphs | None = None
        self.last_cache: weakref.ref[Any] | None = None
        self._compared = {type(part): type(part).forward for part in layer.layer.modules()}
        self._config: Any = None
        self._read()

    @property
    def module(self) -> "Container":
        return self

    def _fingerprint(self) -> tuple[list[int], ...]:
        """Changes when a part or a parameter is swapped, or something is attached to a part.

        It is taken for every token, so its loops are all within built-in functions.
        """
        members = _chained(map(dict.values, _chained(map(_MEMBERS, self._parts))))
        return list(map(id, members)), list(map(len, _chained(map(_ATTACHMENTS, self._parts))))

    def _read(self) -> None:
        """Reads the layer as it now is. If opkiln cannot follow it, `_weights` is None."""
        self._parts = list(self._original.layer.modules())
        self._seen = self._fingerprint()
        self._weights: Weights | None = None
        if any(kind.forward is not forward for kind, forward in self._compared.items()):
            return
        try:
            self._original.check_parts()
        except RefusalError:
            return
        self._config = self._original.config(max_out_tokens=sys.maxsize)
        self._weights = self._original.weights()

    def _is_gathered(self) -> bool:
        """Outside `generate`, ZeRO-3 gathers a weight only when its own module is called.

        This must not read `part.weight`, which would gather it behind the back of ZeRO's trace.
        """
        for each in _chained(map(dict.values, map(_PARAMETERS, self._parts))):
            if (status := getattr(each, "ds_status", None)) and status.name != "AVAILABLE":
                return False
        return True

    def _call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[LayerCall, Tensor] | None:
        """Returns None if the layer's own `forward` must run."""
        if torch.compiler.is_compiling() or torch.is_autocast_enabled():
            return None
        if self._original.layer.training or torch.is_grad_enabled() or not self._is_gathered():
            return None
        replaced = getattr(self._config, ATTRIBUTE)
        try:
            given = arguments.read(replaced, args, kwargs)
            is_new = layer_cache.read(given.holder, replaced["layer_index"]) is None
            if is_new or given.input.shape[1] > 1:
                arguments.check_prompt(self._original.model_config, given)
        except RefusalError:
            return None
        if is_new or self._fingerprint() != self._seen:
            self._read()
            replaced = getattr(self._config, ATTRIBUTE)
        if self._weights is None:
            return None
        if hasattr(given.holder, "get_seq_length"):
            self.last_cache = weakref.ref(given.holder)
        return LayerCall(self._config, replaced, self._weights, given), given.input

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (prepared := self._call(args, kwargs)) is None:
            return self._own_forward(*args, **kwargs)
        call, x = prepared
        return call.result(call.run(x, self.graphs if x.shape[1] == 1 else None))

    def _nothing(self) -> None:
        """There are no copies of the weights to bring up to date."""

    transform_for_inference = transform_for_training = reset_params = _nothing
    fuse_lora = unfuse_lora = _nothing


def _checked(module: torch.nn.Module) -> list[original.Original]:
    """Returns the layers that opkiln can run, and says which those are."""
    found = {each.layer: each for each in original.find(module)}
    compare = Comparison(model.current_device())
    passed, reason = [], None
    for each in found.values():
        try:
            each.check_parts()
            each.check_forward()
            compare(each, is_seeded=True)  # The weights are partitioned, and will change anyway.
        except RefusalError as refusal:
            reason = reason or f"{refusal.reason}, so such layers generate with their own code"
        else:
            passed.append(each)
    summary.say("the hybrid engine", module, [type(each.layer) for each in passed], reason)
    return passed


def create_containers(engine: Any) -> None:
    """Fills the lists that the engine's `create_inference_containers` would."""
    if not hasattr(engine.module, "generate"):  # A critic or a reward model has nothing to gain.
        summary.say("the hybrid engine", engine.module, [], "The model does not generate")
        return
    layers = _checked(engine.module)
    ranks = engine._config.hybrid_engine.inference_tp_size
    if layers and ranks > 1:
        raise NotImplementedError(
            f"opkiln's hybrid engine cannot split layers among {ranks} ranks; set "
            "hybrid_engine.inference_tp_size to 1, so that each rank generates for its own prompts."
        )
    for each in layers:
        engine._inference_containers.append(Container(each))
        engine._orig_modules.append(each.layer)
        engine._orig_fwds.append(each.layer.forward)
        engine.layer_params.append(list(each.layer.parameters()))
        engine.lora_params.append([])
        engine.layer_lora_params.append([])
    if not layers and ranks == 1:
        engine._generate = engine.module.generate  # The engine's `generate` calls this.


def use_graphs(engine: Any) -> None:
    """Takes over from DeepSpeed's graphs, whose replays would not extend the model's KV cache."""
    if getattr(engine, "_decode_graphs", None) is not None:
        engine._decode_graphs = None
        for container in engine._inference_containers:
            container.graphs = graphs.Graphs(are_asked_for=True)


def repeat_cache(engine: Any, repeats: int) -> Any:
    """Repeats each sequence of the prompt that has just run, for its several responses."""
    reference = engine._inference_containers[0].last_cache
    if (cache := reference and reference()) is None:
        raise RuntimeError(
            "Shared prefill needs a prompt that ran in eval mode, with a DynamicCache."
        )
    cache.batch_repeat_interleave(repeats)
    return cache

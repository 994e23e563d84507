"""Kernel injection into one model: first every check, and only then the first change."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from opkiln._replacing.modules import RECORDING_HOOKS, ZERO_HOOKS, class_of, owner_of
from opkiln.deepspeed._ops.transformer_inference.injection import (
    arguments,
    fusing,
    graphs,
    injected_layer,
    layouts,
    original,
    parts,
    saving,
)
from opkiln.deepspeed._ops.transformer_inference.injection.checkpoint import Checkpoint
from opkiln.deepspeed._ops.transformer_inference.injection.comparison import Comparison
from opkiln.deepspeed._ops.transformer_inference.injection.original import Original
from opkiln.deepspeed._ops.transformer_inference.injection.parts import RefusalError

# The dicts in which a module keeps its forward hooks. A hook's handle refers to them.
_HOOKS = [
    *["_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"],
    *["_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"],
]


def current_device() -> torch.device:
    from deepspeed.accelerator import get_accelerator

    return torch.device(get_accelerator().current_device_name())


def _known_only_to_deepspeed(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Returns the layers, such as BLOOM's, that DeepSpeed's own Python will replace."""
    from deepspeed.module_inject.policy import TransformerPolicy
    from deepspeed.module_inject.replace_policy import replace_policies

    # The policy for OPT raises if the last model, of any kind, had an activation that it lacks.
    TransformerPolicy.hf_model_config = None
    classes = set()
    for policy in replace_policies:
        found = policy(None)._orig_layer_class  # A policy imports its classes when it is made.
        classes.update(found if isinstance(found, list) else [found])
    return [
        (name, layer)
        for name, layer in model.named_modules()
        if type(layer) in classes and class_of(layer) not in layouts.LAYOUTS
    ]


def _check_layer(layer: Original, config: Any) -> None:
    layer.check_parts()
    layer.check_forward()
    owners = map(owner_of, layer.layer._forward_hooks.values())
    if any(owner.startswith(ZERO_HOOKS) for owner in owners):
        raise RefusalError(
            f"ZeRO-3 is training {layer.name}, and would not train its replacement",
            "load its weights into a new model",
        )
    if not config.dtype.is_floating_point:
        raise RefusalError(f"An injected layer cannot compute in {config.dtype}")
    ranks, sizes = config.tensor_parallel.tp_size, layer.config()
    counts = {"heads": sizes.heads, "KV heads": sizes.num_kv, "MLP units": sizes.intermediate_size}
    for what, count in counts.items():
        if count > 0 and count % ranks:
            raise RefusalError(
                f"The {count} {what} of {layer.name} cannot be split evenly among {ranks} ranks",
                "choose another tp_size",
            )


def _check_injected(name: str, layer: Any, config: Any) -> None:
    if layer.config.mp_size != config.tensor_parallel.tp_size:
        raise RefusalError(
            f"{name} was injected before with tp_size={layer.config.mp_size}, which cannot change",
            "start from the plain model",
        )


def _move_hooks(old: nn.Module, new: Any) -> None:
    for name in _HOOKS:
        setattr(new, name, getattr(old, name))
    # transformers hooks only its own classes to collect hidden states, and only once.
    owners = map(owner_of, new._forward_hooks.values())
    if RECORDING_HOOKS not in owners and (record := arguments.output_recorder()):
        record(new, "hidden_states", 0)
        new.opkiln_recorder = next(reversed(new._forward_hooks))


def _configure(model: nn.Module, config: Any) -> None:
    """Gives the engine's options to all injected layers, those of an earlier engine too."""
    given = getattr(config, "model_fields_set", None) or config.__fields_set__  # Or pydantic 1.
    are_forbidden = "enable_cuda_graph" in given and not config.enable_cuda_graph
    layers: Iterator[Any] = filter(injected_layer.is_injected, model.modules())
    for layer in layers:
        layer.config.dtype, layer.config.max_out_tokens = config.dtype, config.max_out_tokens
        layer.opkiln_graphs = None if are_forbidden else graphs.Graphs(config.enable_cuda_graph)


class Injection:
    """Making one raises if injection is refused, and changes nothing. `apply` then does it, once.

    In between, DeepSpeed's engine casts the model and makes its group of ranks.
    """

    def __init__(
        self,
        model: nn.Module,
        config: Any,
        index: Mapping[str, Any] | None,
        only: type | None = None,
    ) -> None:
        """`config` is that of `init_inference`, and `index` lists the files of its checkpoint."""
        self._model = model
        self._pending = [each for each in original.find(model) if only in (None, type(each.layer))]
        others = _known_only_to_deepspeed(model)
        for name, layer in others:
            parts.check_additions(name, layer)
        for name, module in model.named_modules():
            if injected_layer.is_injected(module):
                _check_injected(name, module, config)
        for each in self._pending:
            _check_layer(each, config)
        # DeepSpeed's own layers have its own loader, which knows their names.
        self.loads_weights = bool(self._pending) or not others
        if self.loads_weights:
            self._checkpoint = Checkpoint(model, self._pending, index, config.base_dir)
        compare = Comparison(current_device())
        for each in self._pending:
            compare(each, is_seeded=index is not None)
        # The cast would round RoPE's frequencies, and bfloat16 puts position 1,000 out by radians.
        self._frequencies = [
            (module, name, buffer)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name.endswith("inv_freq") and not buffer.is_meta
        ]

    def _replacement(self, layer: Original, config: Any) -> Any:
        from deepspeed import comm

        ranks, group = config.tensor_parallel.tp_size, config.tensor_parallel.tp_group
        rank = comm.get_rank(group) if ranks > 1 else 0

        def read(name: str) -> Tensor:
            whole = self._checkpoint.fused(layer, name, current_device()).to(config.dtype)
            return fusing.shard(name, layer.sources[name], whole, rank, ranks)

        new = injected_layer.build(layer, layer.config(mp_size=ranks), read, group)
        _move_hooks(layer.layer, new)
        saving.attach_to_layer(new)
        return new

    @torch.no_grad()
    def apply(self, config: Any) -> list[type]:
        """Returns the class of each layer that it has replaced."""
        if self.loads_weights:
            self._checkpoint.load_the_rest()
        for module, name, buffer in self._frequencies:
            setattr(module, name, buffer)
        # Each original is freed as soon as it is replaced, so the model is never held twice.
        classes = [type(layer) for layer in {each.layer: None for each in self._pending}]
        replacements = weakref.WeakKeyDictionary[nn.Module, Any]()
        while self._pending:
            each = self._pending.pop()
            if each.layer not in replacements:
                replacements[each.layer] = self._replacement(each, config)
            parent, _, key = each.name.rpartition(".")
            setattr(self._model.get_submodule(parent), key, replacements[each.layer])
        _configure(self._model, config)
        if classes:
            saving.attach_to_model(self._model)
        return classes

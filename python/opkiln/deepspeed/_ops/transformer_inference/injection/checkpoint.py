"""Reads the weights that `init_inference` is given as `checkpoint`.

The files have either transformers' names, or DeepSpeed's fused shards from
`save_mp_checkpoint_path`. They are mapped and not read, so a rank holds one layer at a time.
DeepSpeed's own loader would leave a missing weight unset, and round some of the others to float16.
"""

import collections
import os
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from opkiln._replacing.modules import shape_of
from opkiln.deepspeed._ops.transformer_inference.injection import fusing
from opkiln.deepspeed._ops.transformer_inference.injection.original import Original
from opkiln.deepspeed._ops.transformer_inference.injection.parts import part_at


def _load(path: str) -> dict[str, Tensor]:
    if path.endswith(".safetensors"):
        from safetensors.torch import load_file

        return load_file(path)
    # Files from before torch 1.6 are not archives, and cannot be mapped.
    return dict(torch.load(path, "cpu", weights_only=False, mmap=zipfile.is_zipfile(path)))


def _states(index: Mapping[str, Any], base_dir: str) -> list[Mapping[str, Tensor]]:
    """Returns what each rank saved, given the contents of DeepSpeed's JSON file."""
    listed = index["checkpoints"]
    groups = listed if isinstance(listed, dict) else {"tp": listed}
    folder = index.get("base_dir", base_dir) or ""
    if base_dir and not os.path.isdir(folder):  # The index names where it was saved, and has moved.
        folder = base_dir
    shards, common = (
        [_load(os.path.join(folder, name)) for name in groups.get(group, [])]
        for group in ("tp", "non_tp")
    )
    ranks = 1
    if isinstance(listed, dict) or index.get("parallelization", "pp") != "pp":
        ranks = index.get("mp_size", index.get("tp_size", len(shards)))
    return [collections.ChainMap(*shards[rank::ranks], *common) for rank in range(ranks)]


def _blank(weight: Tensor) -> Tensor:
    return torch.empty(shape_of(weight), device="meta")


def _outside(model: nn.Module, layers: tuple[str, ...]) -> Iterator[tuple[str, nn.Module]]:
    """Yields the modules under none of the prefixes in `layers`, each with its own prefix."""
    for name, module in model.named_modules(remove_duplicate=False):
        if not f"{name}.".startswith(layers):
            yield f"{name}.".lstrip("."), module


class Checkpoint:
    """A model's weights: those of the files if there are any, and otherwise its own."""

    def __init__(
        self,
        model: nn.Module,
        originals: list[Original],
        index: Mapping[str, Any] | None,
        base_dir: str,
    ) -> None:
        """Raises a ValueError unless there is a value of the right shape for every weight."""
        self._model, self._layers = model, tuple(f"{each.name}." for each in originals)
        self._states = [] if index is None else _states(index, base_dir)
        self._aliases = collections.defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self._aliases[id(parameter)].append(name)
        # Reading is the check. It copies nothing, as the files are mapped and "meta" holds no data.
        for original in originals:
            for name in original.sources:
                self.fused(original, name, "meta")
        for prefix, module in _outside(model, self._layers):
            self._loaded(prefix, module)

    def _saved(self, name: str) -> list[Tensor]:
        """Returns each rank's tensor. A model may have been saved with or without its head."""
        base = getattr(self._model, "base_model_prefix", "")
        for key in (name, name.removeprefix(f"{base}."), f"{base}.{name}"):
            if self._states and key in self._states[0]:
                return [state[key] for state in self._states]
        return []

    def _tensor(self, name: str, own: Tensor) -> Tensor:
        names = name, *self._aliases.get(id(own), [])  # A tied weight is saved only once.
        shape, saved = shape_of(own), next(filter(None, map(self._saved, names)), [])
        has_values = not own.is_meta and own.shape == shape
        if not saved and self._states and (isinstance(own, nn.Parameter) or not has_values):
            example = next(iter(self._states[0]), None)
            raise ValueError(f"The checkpoint lacks {name}. Its first key is {example!r}.")
        if not saved and not has_values:
            raise ValueError(
                f"{name} has no values, so the model would compute with unset memory; load it, or "
                "pass checkpoint=."
            )
        tensor = saved[0] if saved else own
        # DeepSpeed's own loader splits the output layer among the ranks before it saves it.
        for dimension, size in enumerate(shape if len(saved) > 1 else ()):
            if tensor.size(dimension) != size:
                tensor = torch.cat(saved, dimension)
        if tensor.shape != shape:
            raise ValueError(f"{name} is {shape}, but the checkpoint has {tuple(tensor.shape)}.")
        return tensor

    def fused(self, original: Original, name: str, device: torch.device | str) -> Tensor:
        """Returns the whole of one of the replacement's parameters, in the layer's dtype."""
        source, layer = original.sources[name], original.layer
        dtype = part_at(layer, source["names"][0]).dtype

        def moved(tensor: Tensor) -> Tensor:  # The file may change, so it must not stay mapped.
            return tensor.detach().to(device, dtype, copy=bool(self._states))

        shards = self._saved(f"{original.name}.{name}")
        if not shards:
            return fusing.fused(
                source,
                lambda key: moved(self._tensor(f"{original.name}.{key}", part_at(layer, key))),
            )
        blank = fusing.fused(source, lambda key: _blank(part_at(layer, key)))
        expected = fusing.shard(name, source, blank, 0, len(shards)).shape
        if wrong := [tuple(each.shape) for each in shards if each.shape != expected]:
            raise ValueError(
                f"{original.name}.{name} is {tuple(expected)}, but the checkpoint has {wrong[0]}."
            )
        return fusing.unsharded(name, source, [moved(each) for each in shards])

    def _loaded(self, prefix: str, module: nn.Module) -> dict[str, Tensor]:
        """Returns the values of a module's own parameters and buffers."""
        state = {
            name: tensor
            for name, tensor in (module._parameters | module._buffers).items()
            if tensor is not None
        }
        unsaved = module._non_persistent_buffers_set & state.keys()
        values = {name: self._tensor(prefix + name, state[name]) for name in state.keys() - unsaved}
        if unset := [name for name in unsaved if state[name].is_meta]:
            new = self._rebuilt(prefix, module, unset[0])
            values |= {name: new.get_buffer(name) for name in unset}
        return values

    def _rebuilt(self, prefix: str, module: nn.Module, buffer: str) -> nn.Module:
        """Returns a new module, for the tables that no checkpoint holds, such as RoPE's."""
        steps = prefix.split(".")
        holders = [self._model.get_submodule(".".join(steps[:end])) for end in range(len(steps))]
        configs = [each.config for each in holders if hasattr(each, "config")]
        try:
            with torch.random.fork_rng(devices=[]), torch.device("cpu"):
                return type(module)(config=configs[-1])
        except (IndexError, TypeError) as error:
            raise ValueError(
                f"{prefix}{buffer} has no values, and no checkpoint holds it; build the model "
                "under accelerate.init_empty_weights(), which leaves its buffers real."
            ) from error

    def load_the_rest(self) -> None:
        """Gives their values to the modules outside the layers."""
        modules = [
            (module, self._loaded(prefix, module))
            for prefix, module in _outside(self._model, self._layers)
        ]
        made: dict[int, Tensor] = {}
        # Every old tensor is looked up first, so that none is freed and its id used again.
        for module, name, own, value in [
            (module, name, getattr(module, name), value)
            for module, values in modules
            for name, value in values.items()
        ]:
            if value is own:
                continue
            is_table = name in module._non_persistent_buffers_set  # It keeps its precision.
            new = value.detach().to(value.dtype if is_table else own.dtype, copy=True)
            if isinstance(own, nn.Parameter):
                new = nn.Parameter(new, own.requires_grad)
            tied = made.setdefault(id(own), new)
            setattr(module, name, tied if tied is new or torch.equal(tied, new) else new)

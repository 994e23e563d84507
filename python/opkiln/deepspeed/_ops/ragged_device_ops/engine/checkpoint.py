"""Loads a model's weights, fills in a tied one, and names any that is missing or misshapen."""

import copy
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

_EMBEDDINGS, _HEAD = ("embed_tokens.weight", "word_embeddings.weight"), "lm_head.weight"


def _short(name: str) -> str:
    """Checkpoints differ in the wrappers that they name before a module."""
    return name.removeprefix("model.").removeprefix("language_model.")


def _shapes(config: Any) -> dict[str, torch.Size]:
    with torch.device("meta"):
        models = importlib.import_module("transformers").AutoModelForCausalLM
        weights = models.from_config(copy.deepcopy(config)).state_dict()
    return {_short(name): each.shape for name, each in weights.items()}


class _Checkpoint:
    """Stands in for the policy's checkpoint engine."""

    def __init__(self, policy: Any, containers: Any) -> None:
        self._source, self._containers = copy.copy(policy._checkpoint_engine), containers
        self._is_tied = getattr(policy._model_config, "tie_word_embeddings", False)
        self._shapes = _shapes(policy.model.config)
        if hasattr(self._source, "model_config"):
            # DeepSpeed would tie Qwen2's head itself, and fails if that has several files.
            self._source.model_config = copy.copy(self._source.model_config)
            self._source.model_config.tie_word_embeddings = False

    def parameters(self) -> Iterator[tuple[str, Tensor]]:
        ends: dict[bool, Tensor] = {}  # The embeddings under False, and the head under True.
        for name, weight in self._source.parameters():
            if (shape := self._shapes.get(_short(name), weight.shape)) != weight.shape:
                raise ValueError(
                    f"The checkpoint's {name} is {tuple(weight.shape)}, but its config says "
                    f"{tuple(shape)}."
                )
            if name.endswith((*_EMBEDDINGS, _HEAD)):
                ends[name == _HEAD] = weight
            if not name.endswith("rotary_emb.inv_freq"):  # Old checkpoints hold this buffer.
                yield name, weight
        if self._is_tied and len(ends) == 1:
            ((has_head, weight),) = ends.items()
            names = self._containers.non_transformer_params.mapping_params
            embeddings = next(name for name in names if name.endswith(_EMBEDDINGS))
            yield embeddings if has_head else _HEAD, weight
        self._check_whole()

    def _check_whole(self) -> None:
        """A container's attribute becomes a tensor once all of its sources have come."""
        layers = enumerate(self._containers.transformer_params)
        places = {f" in layer {index}": each for index, each in layers}
        for place, container in (places | {"": self._containers.non_transformer_params}).items():
            for name in container.annotation_attrs:
                if not isinstance(getattr(container, name), Tensor | None):
                    # Each source maps to "<attribute>.<part>", or to a list of such strings.
                    mapping = container.mapping_params.items()
                    sources = " or ".join(key for key, to in mapping if f"{name}." in str(to))
                    raise ValueError(f"The checkpoint lacks {sources}{place}.")


def populate(policy: Any, own: Callable[[Any], None]) -> None:
    """Has `own`, which is DeepSpeed's method, read the policy's checkpoint through ours."""
    if getattr(policy._model_config, "quantization_config", None):
        raise ValueError(
            "FastGen cannot load a checkpoint with a quantization_config; use the original model."
        )
    lender = copy.copy(policy)
    if policy._checkpoint_engine is not None:
        containers = policy.build_container_map()
        lender._checkpoint_engine = _Checkpoint(policy, containers)
        lender.build_container_map = lambda: containers
    own(lender)

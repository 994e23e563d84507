"""Loads a model's weights, fills in a tied head, and names any weight that is missing."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

_EMBEDDINGS, _HEAD = ("embed_tokens.weight", "word_embeddings.weight"), "lm_head.weight"


class _Checkpoint(NamedTuple):
    source: Any
    is_tied: bool
    containers: Any

    def parameters(self) -> Iterator[tuple[str, Tensor]]:
        # Given a config, DeepSpeed ties Qwen2's head itself, and fails if it has several files.
        source = copy.copy(self.source)
        source.model_config = None
        embeddings, has_head = None, False
        for name, weight in source.parameters():
            embeddings = weight if name.endswith(_EMBEDDINGS) else embeddings
            has_head |= name == _HEAD
            if not name.endswith("rotary_emb.inv_freq"):  # Old checkpoints hold this buffer.
                yield name, weight
        if self.is_tied and not has_head and embeddings is not None:
            yield _HEAD, embeddings
        self._check_whole()

    def _check_whole(self) -> None:
        layers = enumerate(self.containers.transformer_params)
        places = {f" in layer {index}": each for index, each in layers}
        for place, container in (places | {"": self.containers.non_transformer_params}).items():
            for name in container.annotation_attrs:
                if not isinstance(getattr(container, name), Tensor | None):
                    mapping = container.mapping_params.items()
                    sources = " or ".join(key for key, to in mapping if f"{name}." in str(to))
                    raise ValueError(f"The checkpoint lacks {sources}{place}.")


def populate(policy: Any, own: Callable[[Any], None]) -> None:
    """Has `own`, which is DeepSpeed's method, read the policy's checkpoint through ours."""
    lender = copy.copy(policy)
    if policy._checkpoint_engine is not None:
        containers = policy.build_container_map()
        is_tied = getattr(policy._model_config, "tie_word_embeddings", False)
        lender._checkpoint_engine = _Checkpoint(policy._checkpoint_engine, is_tied, containers)
        lender.build_container_map = lambda: containers
    own(lender)

"""The decoder layer, whose first residual add moves into the norm that follows it.

The second stays where it is, as its sum is the layer's output, which hooks and checkpoints see.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opkiln._replacing.comparison import Stage
from opkiln._replacing.modules import shape_of
from opkiln.transformers._patch import attention, families, norm
from opkiln.transformers._patch.serving import Forward
from opkiln.transformers._patch.trial import BATCH, TOKENS, Trial

WHAT = "the residual add, fused with the next norm"


def methods(original: Any) -> dict[str, Forward]:
    family = families.family_of(original)
    passed_on = {"attention_mask", "position_embeddings"}

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or not all(name in kwargs for name in passed_on):
            return original.forward(self, *args, **kwargs)
        x, residual = norm.branch_off(self.input_layernorm, *args)
        x = self.self_attn(hidden_states=x, **kwargs)[0]
        if family.is_gemma:
            x = self.post_attention_layernorm(x)
            x, residual = norm.add_and_normalize(self.pre_feedforward_layernorm, x, residual)
            return residual + self.post_feedforward_layernorm(self.mlp(x))
        x = self.resid_attn_dropout(x) if family.is_phi else x
        x, residual = norm.add_and_normalize(self.post_attention_layernorm, x, residual)
        x = self.mlp(x)
        return residual + (self.resid_mlp_dropout(x) if family.is_phi else x)

    return {"forward": forward}


def stages(trial: Trial) -> Iterator[Stage]:
    (width,) = shape_of(next(trial.module.input_layernorm.parameters()))
    project, mlp = trial.projection(width), trial.projection(width)
    names = "attention_mask", "position_embeddings", "position_ids", "unknown"
    given = {name: trial.probe.normal(1) for name in names}
    given[attention.cache_name(type(trial.module))] = trial.probe.normal(1)

    def attend(hidden_states: Tensor, **kwargs: Any) -> tuple[Tensor, None]:
        """Each argument shows in the result."""
        return project(hidden_states).roll(1, 1) + sum(kwargs[name] for name in given), None

    def run(layer: Any, x: Tensor) -> dict[str, Tensor]:
        return {"its output": torch.sub(layer(x, **given), x)}

    stand_ins = {"self_attn": attend, "mlp": mlp, "gradient_checkpointing": False}
    return trial.stages(trial.probe.normal(BATCH, TOKENS, width), run, stand_ins)

"""The gated MLP, whose activation and product become one kernel."""

from collections.abc import Iterator
from typing import Any

from opkiln._replacing.comparison import MismatchError, Stage
from opkiln._replacing.modules import ACTIVATIONS, class_of
from opkiln.ops._activation import gated, lean_gated
from opkiln.transformers._patch import families
from opkiln.transformers._patch.projections import project
from opkiln.transformers._patch.serving import (
    GATHERING_HOOKS,
    Forward,
    can_bypass,
    can_serve,
    is_watched,
)
from opkiln.transformers._patch.trial import BATCH, TOKENS, Trial

WHAT = "the gated activation"
_WIDTH = 32


def _activation(mlp: Any, is_phi: bool) -> Any:
    return mlp.activation_fn if is_phi else mlp.act_fn


def methods(original: Any) -> dict[str, Forward]:
    is_phi = families.family_of(original).is_phi

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        activation = _activation(self, is_phi)
        function = ACTIVATIONS.get(class_of(activation))
        if len(args) != 1 or kwargs or function is None or not can_bypass(activation):
            return original.forward(self, *args, **kwargs)
        if is_phi:
            gate, up = self.gate_up_proj(*args).chunk(2, dim=-1)
        else:
            gate, up = project(args[0], self.gate_proj, self.up_proj)
        if not can_serve(gate, up):
            return self.down_proj(activation(gate) * up)
        # Phi's `up` shares its memory with the gate, and a hook may edit the product in place.
        keeps_up = is_phi or is_watched(self.down_proj, GATHERING_HOOKS)
        return self.down_proj((gated if keeps_up else lean_gated)(gate, up, function))

    return {"forward": forward}


def stages(trial: Trial) -> Iterator[Stage]:
    is_phi = families.family_of(type(trial.module)).is_phi
    activation = _activation(trial.module, is_phi)
    if class_of(activation) not in ACTIVATIONS:
        raise MismatchError(f"opkiln has no kernel for its activation, {type(activation).__name__}")
    names = ["gate_up_proj"] if is_phi else ["gate_proj", "up_proj"]
    projections = {name: trial.projection(4 * _WIDTH, gain=3) for name in names}
    projections["down_proj"] = trial.projection(4 * _WIDTH)
    x = trial.probe.normal(BATCH, TOKENS, _WIDTH)
    return trial.stages(x, lambda mlp, x: {"its output": mlp(x)}, projections)

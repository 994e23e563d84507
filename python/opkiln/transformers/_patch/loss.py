"""The model's head and its loss, as one linear cross-entropy.

The model's own `forward` still runs, with stand-ins for its head and its loss function. Whatever
else it does, such as adding a router's loss or passing images on, stays its own.
"""

import copy
import functools
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from opkiln._core import custom_op
from opkiln._replacing import modules
from opkiln._replacing.comparison import MismatchError, Stage
from opkiln.ops import _cross_entropy
from opkiln.transformers._patch import lazy_logits, tied
from opkiln.transformers._patch.serving import (
    GATHERING_HOOKS,
    Forward,
    can_bypass,
    can_serve,
    is_recorded_eagerly,
    is_watched,
)
from opkiln.transformers._patch.stand_in import StandIn
from opkiln.transformers._patch.trial import BATCH, Trial

WHAT = "the loss, fused with the head"
_CLASSES, _FEATURES, _TOKENS = 50, 16, 150  # Those of the comparison, which takes two chunks.


def _usual_loss() -> Any:
    return sys.modules["transformers.loss.loss_utils"].ForCausalLMLoss


def why_not_fused(head: Any) -> str | None:
    if type(head).forward is not nn.Linear.forward:  # FSDP2 makes a subclass.
        return f"it is a {modules.class_of(head)}"
    if "forward" in vars(head) and "_old_forward" not in vars(head):
        return "it has a forward of its own"
    return "it has a hook" if is_watched(head, GATHERING_HOOKS) else None


def _in_call_of(head: nn.Module, work: Callable[[Tensor], Any], hidden: Tensor) -> Any:
    """Calls the head with `work` in place of its `forward`, so that its weights are at hand."""
    if can_bypass(head):
        return work(hidden)
    attributes = vars(head)
    name = "_old_forward" if "_old_forward" in attributes else "forward"  # Accelerate's device map.
    before = attributes.get(name)
    attributes[name] = work
    try:
        return head(hidden)
    finally:
        del attributes[name]
        attributes.update({name: before} if before else {})


def _loss_of(logits: Tensor, target: Tensor, options: dict[str, Any]) -> Tensor:
    return _cross_entropy.cross_entropy(logits.flatten(0, -2), target.to(logits.device), **options)


def _is_checkpointed(module: Any) -> bool:
    """Knows transformers' switch and torch's wrapper."""
    is_wrapper = "_checkpoint_wrapped_module" in module._modules
    return is_wrapper or bool(vars(module).get("gradient_checkpointing"))


def _chunking(model: Any, hidden: Tensor, weight: Tensor) -> SimpleNamespace | None:
    """Chunks of four times the usual size save most of the traffic of the weight's gradient.

    They are taken where their memory is at most a quarter of what the layers keep, which for each
    token is about 20 values a feature in each layer.
    """
    classes, features = weight.shape
    if not (is_recorded_eagerly(weight) and hidden.requires_grad):
        return None
    kept = 20 * features * model.config.get_text_config().num_hidden_layers
    if 4 * classes > kept or any(map(_is_checkpointed, model.modules())):
        return None
    return SimpleNamespace(batch_chunk_size=max(4 * features, 256))


class _Scorer:
    """Stands in for the head and the loss function during one call of the model."""

    def __init__(self, model: Any, tied_weight: Tensor | None) -> None:
        self._model, self._head, self._tied_weight = model, model.lm_head, tied_weight
        self._softcap = getattr(model.config, "final_logit_softcapping", None)
        # If the logits are put off, the model passes the head's input on in their place.
        self.placeholder: Tensor | None = None
        self.logits: Tensor | None = None

    def project(self, hidden: Tensor) -> Tensor:
        head, features = self._head, hidden.size(-1)
        if why_not_fused(head) is None and can_serve(hidden):
            is_trained = torch.is_grad_enabled() and head.weight.requires_grad
            if not _cross_entropy.is_one_chunk(hidden.numel() // features, features, is_trained):
                self.placeholder = hidden.view_as(hidden)  # The model may return `hidden` too.
                return self.placeholder
        return lazy_logits.capped(head(hidden), self._softcap)

    def _fused(self, hidden: Tensor, target: Tensor, options: dict[str, Any]) -> tuple[Any, Tensor]:
        """Returns the loss and the logits. It runs while the head's weights are at hand."""
        head, softcap = self._head, self._softcap
        weight = head.weight if self._tied_weight is None else self._tied_weight
        if not can_serve(weight):  # A subclass of Tensor may hold quantized values.
            logits = lazy_logits.capped(functional.linear(hidden, weight, head.bias), softcap)
            return _loss_of(logits, target, options), logits
        loss = _cross_entropy.linear_cross_entropy(
            hidden.flatten(0, -2),
            weight,
            target if target.is_cpu else target.to(hidden.device),
            linear_bias=head.bias,
            options=_chunking(self._model, hidden, weight),
            softcap=softcap,
            **options,
        )
        dtype = custom_op.autocast_dtype(hidden) or hidden.dtype
        is_released = hasattr(weight, "ds_id") or hasattr(head, "_is_fsdp_managed_module")
        return loss, lazy_logits.new([hidden, weight, head.bias], dtype, softcap, is_released)

    def score(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        if self.placeholder is None and not can_serve(logits):
            others = num_items_in_batch, ignore_index, shift_labels
            return _usual_loss()(logits, labels, vocab_size, *others, **kwargs)
        if self.placeholder is not None and logits is not self.placeholder:
            raise RuntimeError("The model changes its logits in a way that opkiln does not know.")
        if shift_labels is None:
            shift_labels = functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
        reduction = "mean" if num_items_in_batch is None else "sum"
        options: Any = {
            "ignore_index": ignore_index,
            "reduction": reduction,
            "dtype": torch.float32,
        }
        if self.placeholder is None:
            loss = _loss_of(logits, shift_labels.flatten(), options)
        else:
            work = functools.partial(self._fused, target=shift_labels.flatten(), options=options)
            loss, self.logits = _in_call_of(self._head, work, self.placeholder)
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.to(loss.device)
        return loss if num_items_in_batch is None else loss / num_items_in_batch


def methods(original: Any) -> dict[str, Forward]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # The compiler fuses the loss itself, and could not return lazy logits.
        is_wanted = kwargs.get("labels") is not None and not is_dynamo_compiling()
        if not is_wanted or self.loss_function is not _usual_loss():
            return original.forward(self, *args, **kwargs)
        tied_weight = None
        if not args and tied.suits(self, kwargs):
            kwargs["inputs_embeds"], tied_weight = tied.embed(
                self.model.embed_tokens, kwargs.pop("input_ids")
            )
        scorer = _Scorer(self, tied_weight)
        config = StandIn(self.config, final_logit_softcapping=None)
        model = StandIn(self, config=config, lm_head=scorer.project, loss_function=scorer.score)
        output = original.forward(model, *args, **kwargs)
        if scorer.placeholder is None:
            return output
        if isinstance(output, tuple):
            return tuple(scorer.logits if each is scorer.placeholder else each for each in output)
        output["logits"] = scorer.logits
        return output

    return {"forward": forward}


class _Hidden(tuple[Tensor]):
    """The output of any backbone, with nothing but its last hidden state."""

    def __getattr__(self, name: str) -> Any:
        return self[0] if name == "last_hidden_state" else None


def stages(trial: Trial) -> Iterator[Stage]:
    if trial.module.loss_function is not _usual_loss():
        raise MismatchError("it has a loss function of its own")
    config = copy.deepcopy(trial.module.config)
    for each in (config, config.get_text_config()):
        vars(each).update(vocab_size=_CLASSES, output_router_logits=False)
    with torch.random.fork_rng(devices=[]):
        head = nn.Linear(_FEATURES, _CLASSES, dtype=torch.float32)
    labels = (trial.probe.normal(BATCH, _TOKENS).abs() * 100).long() % _CLASSES
    labels[0, :20] = -100

    def run(model: Any, hidden: Tensor) -> dict[str, Tensor]:
        output = model(inputs_embeds=hidden, labels=labels, return_dict=True)
        shifted = {"shift_labels": labels, "num_items_in_batch": 7, "return_dict": True}
        return {
            "the loss": output.loss,
            "the logits": output.logits / 1000,
            "an accumulated loss": model(inputs_embeds=hidden, labels=labels, **shifted).loss,
        }

    def backbone(*, inputs_embeds: Tensor, **_: Any) -> _Hidden:
        return _Hidden([inputs_embeds])

    stand_ins: dict[str, Any] = dict.fromkeys(trial.module._modules)
    stand_ins |= {"model": backbone, "lm_head": head, "config": config, "vocab_size": _CLASSES}
    # Logits of this size show a soft cap.
    return trial.stages(20 * trial.probe.normal(BATCH, _TOKENS, _FEATURES), run, stand_ins)

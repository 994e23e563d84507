"""Compares an injected layer with the original, on a small padded prompt and one cached step."""

import copy
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from opkiln._replacing.comparison import MismatchError, Probe, Stage, copy_of, empty_cache
from opkiln.deepspeed._ops.transformer_inference.injection import arguments, fusing, injected_layer
from opkiln.deepspeed._ops.transformer_inference.injection.original import Original
from opkiln.deepspeed._ops.transformer_inference.injection.parts import RefusalError, part_at
from opkiln.deepspeed._replaced_layer import ATTRIBUTE

_PROMPT, _PADDING = 6, 2  # The second of the two sequences starts with the padding.


class _Probe(Probe):
    """The inputs of one comparison, which are the same for every layer of that shape."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        length = _PROMPT + 1
        self.is_text = torch.arange(length, device=device) >= self._tensor([[0], [_PADDING]])
        # The first tokens see each other, as in a prefix LM, which tries a mask that is not causal.
        seen = torch.ones(length, length, dtype=torch.bool, device=device).tril_()
        seen[:, : _PADDING + 2] = True
        self._mask = torch.where(seen & self.is_text[:, None, None], 0.0, -1e30).float()
        self._positions = (self.is_text.cumsum(1) - 1).clamp_(min=0)

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self.device)

    def arguments(self, original: Original, config: Any, tokens: slice) -> dict[str, Any]:
        positions = self._positions[:, tokens]
        mask = self._mask[:, :, tokens, : tokens.stop].contiguous()
        if type(original.attention).__name__ == "MultiHeadSelfAttention":  # It takes no other form.
            mask = self.is_text[:, : tokens.stop].long()
        offered: dict[str, Any] = {"position_ids": positions, "causal_attention_mask": None}
        offered["use_cache"] = True
        offered |= dict.fromkeys(arguments.MASKS, mask)
        if config.rotary_dim > 0:
            angles = positions[..., None] / torch.arange(1, config.rotary_dim // 2 + 1).to(
                positions
            )
            angles = angles.float().repeat(1, 1, 2 if config.rotate_half else 1)
            offered["position_embeddings"] = angles.cos(), angles.sin()
        parameters = getattr(config, ATTRIBUTE)["parameters"]
        return {name: value for name, value in offered.items() if name in parameters}


def _reference(original: Original, probe: _Probe, is_seeded: bool) -> Any:
    def convert(name: str, tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter) and (is_seeded or tensor.is_meta):
            return probe.seeded(name, tensor)
        if tensor.is_meta:
            return tensor
        moved = tensor.detach().to(probe.device)  # The GPU converts faster than the host.
        return moved.float() if moved.is_floating_point() else moved

    twin = copy_of(original.layer, convert)
    for part in twin.modules():
        if arguments.is_flash(config := getattr(part, "config", None)):  # It has no float32.
            part.config = copy.copy(config)
            part.config._attn_implementation = "sdpa"
    missing = [
        (path, part, name)
        for path, part in twin.named_modules()
        for name, each in (vars(part) | part._buffers).items()
        if torch.is_tensor(each) and each.is_meta
    ]
    if missing:
        # No checkpoint has the attention's masks and tables, so a new layer must supply them.
        takes = len(inspect.signature(type(twin)).parameters)  # Older layers take no index.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            new = type(twin)(*(original.model_config, original.position)[:takes])
        for path, part, name in missing:
            setattr(part, name, getattr(new.get_submodule(path), name).to(probe.device))
    return twin


def _call(layer: nn.Module, input: Tensor, named: dict[str, Any]) -> tuple[Tensor, Any]:
    """Returns the layer's output, and its cache if it returns that as a pair of tensors."""
    result = layer(input.clone(), **named)
    output, *others = result if isinstance(result, tuple) else [result]
    return output, next((each for each in others if isinstance(each, tuple)), None)


def _outputs(original: Original, probe: _Probe, is_seeded: bool) -> list[Tensor]:
    """Returns the inputs, and the outputs of the replacement and of the original."""
    reference, config = _reference(original, probe, is_seeded), original.config()
    read = functools.partial(part_at, reference)
    replacement = injected_layer.build(
        original, config, lambda name: fusing.fused(original.sources[name], read)
    )
    replaced, layers = getattr(config, ATTRIBUTE), (replacement, reference)
    inputs = probe.normal(2, _PROMPT + 1, config.hidden_size)
    prompt, token = inputs.split(_PROMPT, 1)
    of_prompt = probe.arguments(original, config, slice(0, _PROMPT))
    if not replaced["is_causal"]:
        return [prompt, *(_call(layer, prompt, of_prompt)[0] for layer in layers)]

    of_token = probe.arguments(original, config, slice(_PROMPT, _PROMPT + 1))
    name = next(each for each in replaced["parameters"] if each in arguments.CACHES)
    takes_pairs = arguments.returns_tuple(replaced) and _call(reference, prompt, of_prompt)[1]

    def generate(layer: nn.Module) -> Tensor:
        cache = None if takes_pairs else empty_cache(replaced["layer_index"])
        first, pair = _call(layer, prompt, of_prompt | {name: cache})
        second, _ = _call(layer, token, of_token | {name: pair or cache})
        return torch.cat([first, second], 1)

    return [inputs, *map(generate, layers)]


def _stages(original: Original, probe: _Probe, is_seeded: bool) -> Iterator[Stage]:
    tensors = _outputs(original, probe, is_seeded)
    is_text = probe.is_text[:, : tensors[0].size(1), None]
    parts = (torch.where(is_text, each, 0).split(_PROMPT, 1) for each in tensors)
    for name, input, *outputs in zip(("a prompt", "a cached step"), *parts, strict=False):
        yield Stage(name, outputs[0], outputs[1], input)


def _compare(original: Original, probe: _Probe, is_seeded: bool) -> None:
    try:
        probe.check(original.name, functools.partial(_stages, original, probe, is_seeded))
    except MismatchError as error:
        if isinstance(cause := error.__cause__, RefusalError):
            raise cause from None
        if cause is not None:
            raise RefusalError(str(error)) from cause
        raise RefusalError(
            f"{error}, so the layer does something that kernel injection does not know of",
            "undo any patch of its class",
        ) from None


class Comparison:
    """Compares layers on one device."""

    def __init__(self, device: torch.device) -> None:
        self._outside_autocast = functools.partial(torch.autocast, device.type, enabled=False)
        with self._outside_autocast():
            self._probe = _Probe(device)

    def __call__(self, original: Original, is_seeded: bool) -> None:
        """Raises a RefusalError on a mismatch. If `is_seeded`, both layers get seeded weights."""
        with torch.no_grad(), self._outside_autocast():
            _compare(original, self._probe, is_seeded)

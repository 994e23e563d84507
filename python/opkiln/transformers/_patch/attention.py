"""The attention module: RoPE in one launch, and opkiln's attention where choice.py prefers it."""

import copy
import functools
import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from opkiln._replacing.comparison import Stage, empty_cache
from opkiln._replacing.modules import RECORDING_HOOKS
from opkiln.ops._rope import rope, rope_of_projections
from opkiln.transformers import _attention
from opkiln.transformers._patch import choice, families
from opkiln.transformers._patch.families import Family
from opkiln.transformers._patch.projections import project
from opkiln.transformers._patch.serving import GATHERING_HOOKS, can_serve, is_watched
from opkiln.transformers._patch.trial import BATCH, TOKENS, Trial

WHAT = "RoPE"
CACHES = "cache", "past_key_values", "past_key_value"  # Releases differ in the name.
_NEEDED = "hidden_states", "position_embeddings", "attention_mask"


def cache_name(kind: Any) -> str:
    parameters = inspect.signature(kind.forward).parameters
    return next((name for name in CACHES if name in parameters), CACHES[0])


def has_plain_cache(kwargs: dict[str, Any]) -> bool:
    """Any other cache may need more than the keys and values, in a way that releases differ in."""
    plain = sys.modules["transformers.cache_utils"].DynamicCache
    return all(kwargs.get(name) is None or type(kwargs[name]) is plain for name in CACHES)


def _projected(module: Any, family: Family, x: Tensor) -> Sequence[Tensor]:
    if not family.is_phi:
        return project(x, module.q_proj, module.k_proj, module.v_proj)
    fused, key_width = module.qkv_proj(x), module.num_key_value_heads * module.head_dim
    parts: list[Tensor] = fused.split([fused.size(-1) - 2 * key_width, key_width, key_width], -1)
    return parts


def _heads(flat: Tensor, size: int, family: Family, norm: Any = None) -> Any:
    """Returns `[batch, heads, tokens, size]`."""
    heads = flat.view(*flat.shape[:-1], -1, size)
    if norm is None:
        return heads.transpose(1, 2)
    if family.head_norms == "after tokens":
        return norm(heads).transpose(1, 2)
    return norm(heads.transpose(1, 2))


def _rotated(module: Any, family: Family, query: Tensor, key: Tensor, tables: Any) -> Any:
    """Takes the two projections, and returns their heads."""
    (cos, sin), size = tables, module.head_dim
    is_ours = can_serve(query, key, cos, sin) and not (cos.requires_grad or sin.requires_grad)
    if is_ours and not family.head_norms and query.dtype == key.dtype:
        return rope_of_projections(query, key, cos, sin, size)
    norms = (module.q_norm, module.k_norm) if family.head_norms else (None, None)
    query, key = _heads(query, size, family, norms[0]), _heads(key, size, family, norms[1])
    if is_ours and query.dtype == key.dtype:
        return rope(query, key, cos, sin, rotary_dim=cos.size(-1))
    return module._source.apply_rotary_pos_emb(query, key, cos, sin)


def _needs_eager(module: Any, mask: Tensor | None) -> bool:
    """A hook may read eager attention's weights, and that function adds a mask even of flags."""
    has_flags = mask is not None and not mask.is_floating_point()
    return has_flags or is_watched(module, (RECORDING_HOOKS, *GATHERING_HOOKS))


def _attend(module: Any, heads: tuple[Tensor, ...], mask: Any, **kwargs: Any) -> Any:
    name, source = module.config._attn_implementation or "eager", module._source
    is_eager = name == "eager"
    theirs = source.eager_attention_forward if is_eager else source.ALL_ATTENTION_FUNCTIONS[name]
    if (
        choice.why_not_ours(module.config, heads[2], module.head_dim, kwargs)
        or not getattr(theirs, "__module__", "").startswith("transformers.")
        or not can_serve(*heads)
        or (is_eager and _needs_eager(module, mask))
    ):
        return theirs(module, *heads, mask, **kwargs)
    # Neither of the two functions reads any other keyword, and eager's goes by its mask alone.
    read: Any = {name: kwargs.get(name) for name in ("dropout", "scaling", "softcap")}
    is_causal = False if is_eager else kwargs.get("is_causal")
    return _attention.attend(
        module, heads[0], heads[1], heads[2], mask, is_causal=is_causal, **read
    )


def methods(original: Any) -> dict[str, Any]:
    family, name_of_cache = families.family_of(original), cache_name(original)
    aliases = [name for name in CACHES if name != name_of_cache]
    paths = [(keyword, path.split(".")) for keyword, path in family.keywords]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_usual = all(it in kwargs for it in _NEEDED) and not any(it in kwargs for it in aliases)
        if args or not is_usual or not has_plain_cache(kwargs):
            return original.forward(self, *args, **kwargs)
        x, tables, mask = [kwargs.pop(name) for name in _NEEDED]
        query, key, value = _projected(self, family, x)
        query, key = _rotated(self, family, query, key, tables)
        value = _heads(value, self.head_dim, family)
        if (cache := kwargs.pop(name_of_cache, None)) is not None:
            key, value = cache.update(key, value, self.layer_idx)
        kwargs["dropout"] = self.attention_dropout if self.training else 0.0
        kwargs["scaling"] = self.scaling
        for keyword, path in paths:
            kwargs[keyword] = functools.reduce(getattr, path, self)
        output, weights = _attend(self, (query, key, value), mask, **kwargs)
        return self.o_proj(output.reshape(*x.shape[:-1], -1).contiguous()), weights

    return {"forward": forward, "_source": sys.modules[original.__module__]}


def stages(trial: Trial) -> Iterator[Stage]:
    module, probe = trial.module, trial.probe
    config, size = copy.copy(module.config), module.head_dim
    config._attn_implementation_internal = "eager"  # The public name would change its parts too.
    of_keys = config.num_key_value_heads * size
    of_queries = module.num_key_value_groups * of_keys
    widths = {"q_proj": of_queries, "k_proj": of_keys, "v_proj": of_keys, "o_proj": of_queries}
    if families.family_of(type(module)).is_phi:
        widths = {"qkv_proj": of_queries + 2 * of_keys, "o_proj": of_queries}
    stand_ins: dict[str, Any] = {name: trial.projection(it, 1.5) for name, it in widths.items()}

    share = (getattr(config, "rope_parameters", None) or vars(config)).get("partial_rotary_factor")
    angles = probe.normal(BATCH, TOKENS, int(size * (share or 1)) // 2).repeat(1, 1, 2)
    mask = torch.full([BATCH, 1, TOKENS, TOKENS], -1e30, dtype=torch.float32).triu(1)

    def run(attention: Any, x: Tensor) -> dict[str, Tensor]:
        cache = {cache_name(type(module)): empty_cache(module.layer_idx)}

        def at(tokens: slice) -> Any:
            return attention(
                hidden_states=x[:, tokens],
                position_embeddings=(angles[:, tokens].cos(), angles[:, tokens].sin()),
                attention_mask=mask[:, :, tokens, : tokens.stop],
                **cache,
            )[0]

        prompt = at(slice(TOKENS - 1))
        return {"a prompt": prompt, "a cached step": at(slice(TOKENS - 1, TOKENS))}

    return trial.stages(probe.normal(BATCH, TOKENS, 64), run, stand_ins | {"config": config})

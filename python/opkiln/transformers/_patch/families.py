"""The families of models that `patch` knows, and how their modules differ from Llama's."""

from typing import NamedTuple


class Family(NamedTuple):
    prefix: str  # Of its classes' names.
    backbone: str = "Model"
    is_gemma: bool = False  # Its norms add 1 to their weights, and also follow each branch.
    is_phi: bool = False  # Its projections are fused, and each branch ends in dropout.
    head_norms: str | None = None  # Where the heads are when they are normalized.
    # What the attention passes on: for each keyword, the path of an attribute.
    keywords: tuple[tuple[str, str], ...] = ()


_OWN_WINDOW = (("sliding_window", "sliding_window"),)
_SHARED_WINDOW = (("sliding_window", "config.sliding_window"),)
_SOFT_CAP = (("softcap", "attn_logit_softcapping"),)

FAMILIES = {
    "gemma2": Family("Gemma2", is_gemma=True, keywords=_OWN_WINDOW + _SOFT_CAP),
    "gemma3": Family(
        "Gemma3", "TextModel", is_gemma=True, head_norms="before tokens", keywords=_OWN_WINDOW
    ),
    "llama": Family("Llama"),
    "mistral": Family("Mistral", keywords=_SHARED_WINDOW),
    "mixtral": Family("Mixtral", keywords=_SHARED_WINDOW),
    "phi3": Family("Phi3", is_phi=True, keywords=_SHARED_WINDOW),
    "qwen2": Family("Qwen2", keywords=_OWN_WINDOW),
    "qwen3": Family("Qwen3", head_norms="after tokens", keywords=_OWN_WINDOW),
    "qwen3_moe": Family("Qwen3Moe", head_norms="after tokens", keywords=_OWN_WINDOW),
}
_BY_MODULE = {f"transformers.models.{name}.modeling_{name}": it for name, it in FAMILIES.items()}


def family_of(kind: type) -> Family:
    return _BY_MODULE[kind.__module__]


def role_of(kind: type) -> str | None:
    """Returns the name of a class of a known family, less the family's own part of that name."""
    if (family := _BY_MODULE.get(kind.__module__)) is None:
        return None
    role = kind.__qualname__.removeprefix(family.prefix)
    return "backbone" if role == family.backbone else role

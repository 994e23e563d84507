"""Moves the models of Hugging Face's transformers onto opkiln's kernels."""

import typing as _typing

from opkiln import _after_import
from opkiln.transformers import _registration
from opkiln.transformers._report import Report

if _typing.TYPE_CHECKING:
    import torch

__all__ = ["Report", "enable", "patch"]


def patch(model: "torch.nn.Module") -> Report:
    """Moves a model's norms, gated activations, RoPE, attention and loss onto opkiln's kernels.

    It knows Llama, Mistral, Qwen2, Qwen3, Gemma 2, Gemma 3, Phi-3, and the dense parts of Mixtral
    and Qwen3-MoE. Each replacement is first compared with the module that it replaces, and a module
    that is unknown or differs is left as it is. Attention stays with torch on a card for which
    torch has a fused kernel.

    The model changes in place, and keeps its parameters, state dict, config and hooks. Given
    `labels`, it computes its `logits` only if they are read. A second call changes nothing, and no
    other model changes.

    Args:
        model: A model of transformers, or any module around one, such as PEFT's. It may be on any
            device. Patch it before FSDP, DeepSpeed or a trainer takes it.

    Returns:
        A `Report` of what was changed and what was left, which prints as a summary.

    Raises:
        TypeError: `model` is not a module.
    """
    from opkiln.transformers import _patch

    return _patch.patch(model)


def enable() -> None:
    """Registers `attn_implementation="opkiln"` with transformers, and the function for its masks.

    Pass that to `from_pretrained`, or call `model.set_attn_implementation("opkiln")`. No other
    model changes. On a GPU, the model must compute in float16 or bfloat16.

    `enable` may be called more than once, before or after `import transformers`, and holds for this
    process only. It imports neither transformers nor torch.
    """
    _after_import.install(_registration.BY_MODULE)

"""Gives the models of Hugging Face's transformers opkiln's attention."""

from opkiln import _after_import
from opkiln.transformers import _registration

__all__ = ["enable"]


def enable() -> None:
    """Registers `attn_implementation="opkiln"` with transformers, and the function for its masks.

    Pass that to `from_pretrained`, or call `model.set_attn_implementation("opkiln")`. No other
    model changes. On a GPU, the model must compute in float16 or bfloat16.

    `enable` may be called more than once, before or after `import transformers`, and holds for this
    process only. It imports neither transformers nor torch.
    """
    _after_import.install(_registration.BY_MODULE)

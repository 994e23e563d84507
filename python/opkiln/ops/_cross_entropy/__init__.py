"""Cross-entropy, alone or fused with the linear layer that makes its logits."""

from opkiln.ops._cross_entropy.api import cross_entropy, linear_cross_entropy
from opkiln.ops._cross_entropy.chunks import is_one_chunk

__all__ = ["cross_entropy", "is_one_chunk", "linear_cross_entropy"]

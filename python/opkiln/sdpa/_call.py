"""The arguments of one call of torch's `scaled_dot_product_attention`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from opkiln._core import custom_op
from opkiln._core.dtypes import DTYPES
from opkiln.ops import _flash
from opkiln.ops._flash import is_plain


def _narrowed(tensor: Any) -> Any:
    is_eligible = tensor is not None and tensor.dtype in DTYPES
    return custom_op.narrowed_by_autocast(tensor) if is_eligible else tensor


class Call(NamedTuple):
    query: Any
    key: Any
    value: Any
    attn_mask: Any = None
    dropout_p: Any = 0.0
    is_causal: Any = False
    scale: Any = None
    enable_gqa: Any = False

    @staticmethod
    def of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call | None":
        """Returns None for arguments that do not fit, as torch has the better error for them."""
        try:
            return Call(*args, **kwargs) if len(args) <= 6 else None
        except TypeError:
            return None

    def is_plain(self) -> bool:
        has_plain_mask = self.attn_mask is None or is_plain(self.attn_mask)
        return (
            has_plain_mask and is_plain(self.query) and is_plain(self.key) and is_plain(self.value)
        )

    def after_autocast(self) -> "Call":
        """torch chooses its kernel for the tensors as autocast has converted them."""
        if custom_op.autocast_dtype(self.query) is None:
            return self
        query, key, value = (_narrowed(each) for each in self[:3])
        mask = self.attn_mask
        if mask is not None:
            mask = _narrowed(_flash.unexpanded(mask)).expand(mask.shape)
        return Call(query, key, value, mask, *self[4:])

    def passed_to(self, function: Callable[..., Any]) -> Any:
        """Calls our function or torch's, which before 2.5 has no `enable_gqa`."""
        if self.enable_gqa is False:
            return function(*self[:6], scale=self.scale)
        return function(*self[:6], scale=self.scale, enable_gqa=self.enable_gqa)

"""Gives an unedited model opkiln's attention, where torch has no fused kernel for it."""

from opkiln import _requirements

__all__ = ["disable", "enable"]


def enable() -> None:
    """Runs opkiln's attention wherever torch's would take its math path on a GPU.

    It replaces `torch.nn.functional.scaled_dot_product_attention`, for this process, and may be
    called more than once. A module that has already imported that function by name keeps torch's.
    It works under `torch.compile` too.

    Calls for which torch has a fused kernel, and calls on the CPU, stay with torch. So do those
    that opkiln's kernels cannot take, such as float32 ones, and a line on standard error then gives
    each reason once. docs/switching-on.md lists them.
    """
    _requirements.require_torch()
    from opkiln.sdpa import _switch

    _switch.turn_on()


def disable() -> None:
    """Leaves all attention to torch again. It does nothing unless `enable` has been called."""
    _requirements.require_torch()
    from opkiln.sdpa import _switch

    _switch.turn_off()

"""Routes tokens to the experts of a mixture (MoE), sorts them by expert, and brings them back."""

from opkiln.ops._moe.kernels import gather, route, scatter

__all__ = ["gather", "route", "scatter"]

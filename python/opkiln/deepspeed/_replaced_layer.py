"""Lets a model that was injected and pickled under opkiln 0.1.0 load: it names this path."""

from opkiln.deepspeed._patches.replaced_layer import Replaced

__all__ = ["Replaced"]

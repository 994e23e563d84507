"""Moves a model of transformers onto opkiln's kernels, module by module.

A module is moved by giving it a subclass of its own class, with the same name and another
`forward`. Its parameters, children and hooks stay where they are, the projections are still called
as modules, and no class or function of transformers changes.
"""

from opkiln.transformers._patch.walk import patch

__all__ = ["patch"]

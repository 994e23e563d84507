"""RoPE (rotary position embedding): pairs of a head's columns rotate by their token's position."""

from opkiln.ops._rope.api import rope
from opkiln.ops._rope.projected import rope_of_projections
from opkiln.ops._rope.tables import RopeTables, apply_rope, check, frequencies, tables_at

__all__ = [
    "RopeTables",
    "apply_rope",
    "check",
    "frequencies",
    "rope",
    "rope_of_projections",
    "tables_at",
]

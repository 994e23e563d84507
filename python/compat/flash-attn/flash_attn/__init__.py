"""opkiln's stand-in for flash-attn. It is not Dao-AILab's package."""

import importlib.util

if not (importlib.util.find_spec("opkiln") and importlib.util.find_spec("opkiln.flash_attn")):
    raise ModuleNotFoundError(
        "This flash_attn is opkiln's stand-in, and needs a release of opkiln that has "
        "opkiln.flash_attn. Install that, or remove the stand-in with `pip uninstall flash-attn`.",
        name="opkiln.flash_attn",
    )

from flash_attn import flash_attn_interface as flash_attn_interface
from opkiln.flash_attn import *

# Callers choose their arguments by this, and some of them split it into integers.
__version__ = "2.8.3"

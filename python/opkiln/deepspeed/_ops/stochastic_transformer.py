"""DeepSpeed's `stochastic_transformer` op: its `transformer` op, less some synchronisation.

opkiln's has none to leave out.
"""

from opkiln.deepspeed._ops.transformer import *  # noqa: F403
from opkiln.deepspeed._ops.transformer import __all__ as __all__

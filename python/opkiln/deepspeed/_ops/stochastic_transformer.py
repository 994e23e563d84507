"""DeepSpeed's `stochastic_transformer` op, which here is the same as `transformer`.

DeepSpeed's version gains speed by leaving out some synchronisation. opkiln has none to leave out.
"""

from opkiln.deepspeed._ops.transformer import *  # noqa: F403
from opkiln.deepspeed._ops.transformer import __all__ as __all__

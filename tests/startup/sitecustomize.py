"""Makes Python collect garbage less often, in a test and in children that inherit its PYTHONPATH.

Importing torch makes a million objects that last. Walking them for garbage, as they are made and
again on exit, would take a third of a short process's time.
"""

import atexit
import gc

gc.set_threshold(2_000_000)
atexit.register(gc.freeze)

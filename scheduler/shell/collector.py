"""Tunes Python's garbage collector for a scheduler that runs for months and reloads models.

A loaded model's pool, instances and queues refer to each other in cycles, so after a reload only
the collector can free them. They have lived long enough that this takes a full collection. By
default, Python makes one only after some 90,000 more objects have been allocated than freed.
Requests free what they allocate, so that takes hundreds of reloads. By then the garbage fills
several MiB, and collecting it returns no pages, because live objects are scattered among it.
"""

import gc
from typing import Final

# The first two are Python 3.11's defaults. The last allows a full collection after every collection
# of the middle generation. Python still skips it until the old objects have grown by a quarter, so
# the larger the heap, the more rarely it is scanned.
_THRESHOLDS: Final = (700, 10, 0)


def tune_collector() -> None:
    """Call this once, at the end of start-up."""
    gc.freeze()  # Most objects made during start-up live on, so the collector can skip them.
    gc.collect()  # This finds nothing, but makes Python count that quarter without the frozen ones.
    gc.set_threshold(*_THRESHOLDS)

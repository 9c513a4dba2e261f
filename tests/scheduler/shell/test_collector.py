"""How soon the scheduler's garbage collector frees old cycles, and how often it scans them all."""

import subprocess
import sys

PROGRAM = """
import gc, sys, weakref
from collections import deque
from shoal.scheduler.shell.collector import tune_collector

class Generation:
    def __init__(self):
        self.parts = [[self] for _ in range(300)]

made_at_start_up = [[] for _ in range(200_000)]
gc.collect()  # Python makes a full collection during a long start-up.
tune_collector()
serving, unfreed = deque(maxlen=int(sys.argv[1])), weakref.WeakSet()
most_dead, full_collections = 0, gc.get_stats()[2]["collections"]
for _ in range(1000):
    serving.append(Generation())
    unfreed.add(serving[-1])
    most_dead = max(most_dead, len(unfreed) - len(serving))
print(most_dead, gc.get_stats()[2]["collections"] - full_collections)
"""


def load_1000_generations(serving):
    """Return the most that were dead but not freed, and the number of full collections."""
    command = [sys.executable, "-c", PROGRAM, str(serving)]
    return map(int, subprocess.run(command, capture_output=True, check=True).stdout.split())


def test_replaced_generations_are_freed_before_many_pile_up():
    most_dead, _ = load_1000_generations(serving=30)
    assert 0 < most_dead < 80


def test_full_collections_become_rarer_as_the_heap_grows():
    _, with_small_heap = load_1000_generations(serving=30)
    _, with_growing_heap = load_1000_generations(serving=1000)
    assert with_growing_heap < with_small_heap / 2

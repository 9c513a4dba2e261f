"""Returning the memory that gRPC's threads have freed."""

import subprocess
import sys

PROGRAM = """
import asyncio, sys, threading
import psutil
from shoal.frontend.grpc import heap
from shoal.linux.heap import reuse_large_buffers, share_one_heap

def receive():
    message = b"x" * (12 << 20)
    together.wait()

async def pause():
    heap._IDLE_S = 0
    trimming = asyncio.create_task(heap.trim_when_idle(lambda: 1))
    for _ in range(10):
        await asyncio.sleep(0)
    trimming.cancel()

reuse_large_buffers()
if sys.argv[1] == "shared":
    share_one_heap()
start, together = psutil.Process().memory_info().rss, threading.Barrier(2)
threads = [threading.Thread(target=receive) for _ in range(2)]
for step in (threading.Thread.start, threading.Thread.join):
    for thread in threads:
        step(thread)
before = psutil.Process().memory_info().rss
asyncio.run(pause())
print((before - start) >> 20, (psutil.Process().memory_info().rss - start) >> 20)
"""


def kept_mib(heaps):
    """Return how much freed memory a process keeps before a pause in the calls, and after it."""
    done = subprocess.run([sys.executable, "-c", PROGRAM, heaps], capture_output=True, check=True)
    return map(int, done.stdout.split())


def test_a_pause_returns_what_threads_have_freed_only_if_they_share_a_heap():
    before, after = kept_mib("shared")
    assert after < 8 < 20 < before
    assert min(kept_mib("apart")) > 8

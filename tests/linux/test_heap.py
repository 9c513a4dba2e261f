"""When glibc keeps a huge buffer for reuse."""

import subprocess
import sys

PROGRAM = """
import psutil
from shoal.linux.heap import HugeBuffers

def kept_mib(sizes):
    heap.adjust_to(sizes)
    buffer = b"x" * (60 << 20)
    del buffer
    return (psutil.Process().memory_info().rss - start) >> 20

heap, start = HugeBuffers(), psutil.Process().memory_info().rss
print(kept_mib([16 << 20]), kept_mib([16 << 20, 60 << 20]), kept_mib([16 << 20]))
"""


def test_a_huge_buffer_is_kept_for_reuse_only_while_a_huge_segment_is_mapped():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, check=True)
    before, during, after = map(int, done.stdout.split())
    assert max(before, after) < 10
    assert during >= 55

"""Whether a silent process has stalled or is busy. The processes are real, and the times given."""

import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest

from shoal.linux.stalls import BUSY_LIMIT_S, STALL_LIMIT_S, RunningClock, StallDetector
from tests.support.server import wait_for


@contextmanager
def spinning():
    with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as child:
        try:
            yield psutil.Process(child.pid)
        finally:
            child.kill()


def silent_seconds_allowed(detector, start=0):
    return next(now_s for now_s in range(start + 1, 1000) if detector.check(False, now_s)) - start


@pytest.mark.slow
def test_a_process_that_computes_gets_longer_than_one_that_stands_still():
    with spinning() as process:
        wait_for(lambda: process.cpu_times().user > 0.1)
        assert silent_seconds_allowed(StallDetector(process.pid, 0)) == BUSY_LIMIT_S
        process.suspend()
        wait_for(lambda: process.status() == psutil.STATUS_STOPPED)
        detector = StallDetector(process.pid, 0)
        assert not any(detector.check(now_s % 5 == 0, now_s) for now_s in range(1, 101))
        assert silent_seconds_allowed(detector, 100) == STALL_LIMIT_S


def test_a_freeze_counts_as_one_step(monkeypatch):
    readings = iter([100, 101, 500, 501])
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: next(readings))
        clock = RunningClock(max_step_s=2)
        elapsed = [clock.elapsed_s() for _ in range(3)]
    assert elapsed == [1, 3, 4]

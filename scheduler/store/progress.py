"""How far one snapshot has got."""

import time
from collections.abc import Callable
from typing import Final

REPORT_INTERVAL_S: Final = 1.0
# A snapshot with more to do than this makes way for smaller ones.
LARGE_BYTES: Final = 64 << 20
LARGE_FILES: Final = 5_000


class LargeJobError(Exception):
    """The job must start again on one of the threads for large jobs."""


class StoppedError(Exception):
    """The server is exiting."""


class Progress:
    """Reports come from the work itself, so one that hangs on a dead disk falls silent."""

    def __init__(
        self, report: Callable[[], None] = lambda: None, may_be_large: bool = True
    ) -> None:
        self.done_bytes = self.total_bytes = 0
        self.may_be_large = may_be_large
        self.stopped = False
        self._report = report
        self._next_report_s = time.monotonic() + REPORT_INTERVAL_S

    def begin(self, total_bytes: int, files: int) -> None:
        self.done_bytes, self.total_bytes = 0, total_bytes
        if not self.may_be_large and (total_bytes > LARGE_BYTES or files > LARGE_FILES):
            raise LargeJobError

    def advance(self, size_bytes: int = 0) -> None:
        if self.stopped:
            raise StoppedError
        self.done_bytes += size_bytes
        self.total_bytes = max(self.total_bytes, self.done_bytes)
        if (now_s := time.monotonic()) >= self._next_report_s:
            self._next_report_s = now_s + REPORT_INTERVAL_S
            self._report()

"""Reports the progress of one of the store's jobs, and lets the job be interrupted."""

import time
from collections.abc import Callable
from typing import Final

REPORT_INTERVAL_S: Final = 1.0
# A job with more to do than this is large, and moves to the threads for large jobs.
LARGE_BYTES: Final = 64 << 20
LARGE_FILES: Final = 5_000


class LargeJobError(Exception):
    """The job must start again on one of the threads for large jobs."""


class StoppedError(Exception):
    """The server is exiting."""


class Progress:
    """Counts the bytes of one job, which calls `advance` as it works.

    Reports are made by those calls and not by a timer, so a job that hangs on a dead disk stops
    reporting, and the core can tell.
    """

    def __init__(
        self, report: Callable[[], None] = lambda: None, may_be_large: bool = True
    ) -> None:
        self.done_bytes = self.total_bytes = 0
        self.may_be_large = may_be_large
        self._stopped = False
        self._report = report
        self._next_report_s = time.monotonic() + REPORT_INTERVAL_S

    def begin(self, total_bytes: int, files: int) -> None:
        """Start counting. Raises `LargeJobError` if the job is too large for its thread."""
        self.done_bytes, self.total_bytes = 0, total_bytes
        if not self.may_be_large and (total_bytes > LARGE_BYTES or files > LARGE_FILES):
            raise LargeJobError

    def expect(self, size_bytes: int) -> None:
        """Raise the total, if need be, so that this much is still to be done."""
        self.total_bytes = max(self.total_bytes, self.done_bytes + size_bytes)

    def stop(self) -> None:
        """From any thread, make the job's next `advance` raise `StoppedError`."""
        self._stopped = True

    def advance(self, size_bytes: int = 0) -> None:
        if self._stopped:
            raise StoppedError
        self.done_bytes += size_bytes
        self.total_bytes = max(self.total_bytes, self.done_bytes)
        if (now_s := time.monotonic()) >= self._next_report_s:
            self._next_report_s = now_s + REPORT_INTERVAL_S
            self._report()

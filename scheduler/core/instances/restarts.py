"""Whether a lost worker is replaced, and how soon.

A worker that cannot load, or dies with nothing to do, points at a fault in the model. After a few
such faults the instance is *benched*: it counts as unavailable, and is tried again only at long
intervals. A worker that dies in a batch may only have met a bad request. If that could make the
model unready, one client's retries would drain a whole fleet, so such losses only slow restarts.
"""

from typing import Final

from msgspec import Struct

from shoal.scheduler.core.timers import MILLISECOND_NS, SECOND_NS

MAX_FAULTS: Final = 4  # This many faults in a row bench the instance.
# Once a worker has lived this long, earlier losses are forgotten.
STABLE_NS: Final = 60 * SECOND_NS

# The wait before a restart doubles from the first of these to the second.
_FIRST_DELAY_NS: Final = 100 * MILLISECOND_NS
_MAX_DELAY_NS: Final = SECOND_NS
# The same, for an instance that is benched.
_FIRST_BENCH_NS: Final = 5 * SECOND_NS
_MAX_BENCH_NS: Final = 60 * SECOND_NS


class Backoff:
    """Counts an instance's losses since it last completed a batch."""

    def __init__(self) -> None:
        self.losses = 0
        self.benched = False
        self._faults = 0  # The latest losses in a row that were not excused.
        self._benchings = 0

    def loaded(self) -> None:
        self.benched = False

    def survived(self) -> None:
        """The worker has shown that the model works, so earlier losses are forgotten."""
        self.losses = self._faults = self._benchings = 0

    def lost(self, lived_ns: int, excused: bool) -> int:
        """Count a loss, and return how long to wait before starting the replacement.

        A loss is `excused` if a request or the GPU may have caused it, rather than the model.
        """
        if lived_ns >= STABLE_NS:
            self.survived()
        self.losses += 1
        self._faults = 0 if excused else self._faults + 1
        self.benched = self._faults >= MAX_FAULTS
        if self.benched:
            self._benchings += 1
            return _doubled(_FIRST_BENCH_NS, self._benchings - 1, _MAX_BENCH_NS)
        # One bad request may kill two workers: in its batch, and again when it is retried alone.
        # Neither replacement has to wait.
        free_losses = 2 if excused else 1
        if self.losses <= free_losses:
            return 0
        return _doubled(_FIRST_DELAY_NS, self.losses - free_losses - 1, _MAX_DELAY_NS)


class DeviceOutage(Struct, frozen=True):
    """Why a GPU fault or a lost CUDA context has stopped an instance, until it has loaded again."""

    reason: str
    caused_by_request: bool = False  # Whether a request that it was running may be the cause.


class RestartPolicy:
    """What has gone wrong with one instance, and when its next worker may start."""

    def __init__(self, device_error: str | None) -> None:
        # A failed first load fails the model's load. Later failures restart the worker.
        self.restart_on_failure = False
        self.next_start_ns = 0
        self.last_error: str | None = None  # Why the latest worker was lost.
        self.device_error = device_error  # While this is set, no worker may start on its device.
        self.outage: DeviceOutage | None = None
        self._backoff = Backoff()

    @property
    def benched(self) -> bool:
        return self._backoff.benched

    @property
    def first_load_failed(self) -> bool:
        return self.last_error is not None and not self.restart_on_failure

    def keep_restarting(self) -> None:
        self.restart_on_failure = True

    def loaded(self) -> None:
        self.restart_on_failure, self.outage = True, None
        self._backoff.loaded()

    def batch_completed(self) -> None:
        self._backoff.survived()

    def cannot_start(self, reason: str) -> None:
        """Fail the first load before any worker has started."""
        self.last_error = reason

    def worker_lost(self, reason: str, now_ns: int, lived_ns: int, excused: bool) -> None:
        self.last_error = reason
        if self.restart_on_failure:
            self.next_start_ns = now_ns + self._backoff.lost(lived_ns, excused)

    def evicted(self, outage: DeviceOutage) -> None:
        self.outage = outage

    def device_failed(self, error: str) -> None:
        """The device is unusable. A load in progress goes on without this instance for now."""
        self.device_error = error
        if not self.first_load_failed:
            self.restart_on_failure = True

    def wait_for_device(self, error: str) -> None:
        self.restart_on_failure, self.outage = True, DeviceOutage(error)

    def device_recovered(self, start_at_once: bool) -> None:
        self.device_error = None
        if start_at_once:
            self._backoff, self.next_start_ns = Backoff(), 0


def _doubled(first_ns: int, times: int, most_ns: int) -> int:
    return min(first_ns << min(times, 16), most_ns)

"""Gunicorn's arbiter, changed to replace only the frontends that have really stalled."""

import logging
import signal
from collections.abc import Callable
from typing import Any, Final

from gunicorn.arbiter import Arbiter

from shoal.frontend.sockets.handover import Handover
from shoal.linux.stalls import RunningClock, StallDetector

logger = logging.getLogger(__name__)

_MIN_INTERVAL_S: Final = 0.5  # Gunicorn's loop turns at least once a second.


class FrontendArbiter(Arbiter):  # type: ignore[misc]
    """The parent of the frontends.

    It calls `heartbeat` about once a second, so that its own parent or systemd can tell if it
    stalls.
    """

    def __init__(self, app: Any, heartbeat: Callable[[], None], handover: Handover | None) -> None:
        self._handover = handover
        self._heartbeat = heartbeat
        self._clock = RunningClock()
        self._due_s = 0.0
        # By pid: each frontend's detector, and the time of its last heartbeat.
        self._watched: dict[int, tuple[StallDetector, float]] = {}
        super().__init__(app)

    def handle_int(self) -> None:
        """Stop gracefully at Ctrl-C too. At a second Ctrl-C, Gunicorn still stops at once."""
        self.handle_term()

    def spawn_worker(self) -> None:
        if handover := self._handover:
            handover.before_fork()
        super().spawn_worker()  # This call returns only in the arbiter.
        if handover:
            handover.after_fork()

    def stop(self, graceful: bool = True) -> None:
        if handover := self._handover:
            handover.stopping()
        super().stop(graceful)

    def murder_workers(self) -> None:
        """Replace Gunicorn's timeout, which would kill a busy frontend, or all after a freeze."""
        self._check_frontends()

    def reap_workers(self) -> None:
        """Also check for stalls here: while it stops, Gunicorn does not call `murder_workers`."""
        super().reap_workers()
        self._check_frontends()

    def _check_frontends(self) -> None:
        now_s = self._clock.elapsed_s()
        if now_s < self._due_s:
            return
        self._due_s = now_s + _MIN_INTERVAL_S
        self._heartbeat()
        earlier, self._watched = self._watched, {}
        for pid, frontend in list(self.WORKERS.items()):
            detector, last_beat = earlier.get(pid) or (StallDetector(pid, now_s), 0.0)
            beat = frontend.tmp.last_update()
            if stall := detector.check(beat != last_beat, now_s):
                logger.error("frontend %d %s; replacing it", pid, stall)
                self.kill_worker(pid, signal.SIGKILL)
            else:
                self._watched[pid] = detector, beat

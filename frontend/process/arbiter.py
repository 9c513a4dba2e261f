"""Gunicorn's arbiter, with Shoal's watch over the frontends and a heartbeat of its own."""

import logging
import signal
from collections.abc import Callable
from typing import Any, Final

from gunicorn.arbiter import Arbiter

from shoal.linux.stalls import RunningClock, StallDetector

logger = logging.getLogger(__name__)

_MIN_INTERVAL_S: Final = 0.5  # Gunicorn's loop turns at least once a second.


class WatchfulArbiter(Arbiter):  # type: ignore[misc]
    def __init__(self, app: Any, heartbeat: Callable[[], None]) -> None:
        self._heartbeat = heartbeat
        self._clock = RunningClock()
        self._due_s = 0.0
        self._watched: dict[int, tuple[StallDetector, float]] = {}  # With the last beat, by pid.
        super().__init__(app)

    def handle_int(self) -> None:
        """Finish the requests in flight. Gunicorn still gives up on them at a second Ctrl-C."""
        self.handle_term()

    def spawn_worker(self) -> None:
        if handover := self.app.handover:
            handover.before_fork()
        super().spawn_worker()  # It returns only in the arbiter.
        if handover:
            handover.after_fork()

    def stop(self, graceful: bool = True) -> None:
        if handover := self.app.handover:
            handover.stopping()
        self.app.release_grpc_port()  # A successor need not wait for the last calls to finish.
        super().stop(graceful)

    def murder_workers(self) -> None:
        """Gunicorn's own rule would kill a busy frontend, and all of them after a freeze."""
        self._keep_watch()

    def reap_workers(self) -> None:
        """Gunicorn calls only this while it waits for frontends to finish."""
        super().reap_workers()
        self._keep_watch()

    def _keep_watch(self) -> None:
        now_s = self._clock.elapsed_s()
        if now_s < self._due_s:
            return
        self._due_s = now_s + _MIN_INTERVAL_S
        self._heartbeat()
        earlier, self._watched = self._watched, {}
        for pid, frontend in list(self.WORKERS.items()):
            detector, last_beat = earlier.get(pid) or (StallDetector(pid, now_s), 0.0)
            beat = frontend.tmp.last_update()
            if problem := detector.check(beat != last_beat, now_s):
                logger.error("frontend %d %s; replacing it", pid, problem)
                self.kill_worker(pid, signal.SIGKILL)
            else:
                self._watched[pid] = detector, beat

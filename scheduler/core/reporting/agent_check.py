"""What the server tells HAProxy's agent check: whether to send it requests, and what share.

The weight is *health* times *pace*. Health is the share of instances that work, times the share
of frontends that respond. Pace falls with the square root of the time that requests take here. That
time grows at most in proportion to the traffic that the weight attracts, so the loop through
HAProxy has a gain of a half, and settles.
"""

from collections.abc import Iterator, Mapping
from typing import Final

from msgspec import Struct

from shoal.scheduler.core.catalog import CatalogPublisher
from shoal.scheduler.core.clients.heartbeats import Heartbeats
from shoal.scheduler.core.models.lifecycle import ModelLifecycle
from shoal.scheduler.core.pools.pool import WorkerPool
from shoal.scheduler.core.timers import MILLISECOND_NS, NEVER, Timers

SAMPLE_NS: Final = 500 * MILLISECOND_NS
_STEP: Final = 0.2  # How far each sample moves the pace towards what it shows.
_KNEE_NS: Final = 50 * MILLISECOND_NS  # Times well below this hardly lower the pace.


class _Mark(Struct):
    """A generation at one sample."""

    succeeded: int
    spent_ns: int
    executions: int
    outstanding: int
    stalled_since_ns: int = NEVER  # Since when it has had work, and has finished none.


class AgentCheck:
    """It reads the counters on a timer, so a request costs it nothing."""

    def __init__(
        self,
        timers: Timers,
        models: Mapping[str, ModelLifecycle],
        catalog: CatalogPublisher,
        heartbeats: Heartbeats,
    ) -> None:
        self._timers = timers
        self._models = models
        self._catalog = catalog
        self._heartbeats = heartbeats
        self._marks: dict[int, _Mark] = {}  # By generation.
        self._pace = 1.0
        self._timers.wake(self)

    def reply(self) -> str:
        """Always the whole state: HAProxy keeps any part that a reply leaves out."""
        if not self._heartbeats.responsive_share():
            return f"down drain {self.weight()}%\n"
        return f"up {'drain' if self._catalog.unready_reasons() else 'ready'} {self.weight()}%\n"

    def weight(self) -> int:
        health = self._health() * self._heartbeats.responsive_share()
        return max(1, round(100 * health * self._pace))  # To HAProxy, 0% is a drain.

    def advance(self, now_ns: int) -> None:
        earlier, self._marks = self._marks, {}
        succeeded = stalled = total_ns = 0
        for pool in self._pools():
            mark = self._marks[pool.id] = _mark(pool)
            before = earlier.get(pool.id, mark)
            succeeded += mark.succeeded - before.succeeded
            total_ns += mark.spent_ns - before.spent_ns
            if mark.outstanding and mark.executions == before.executions:
                # A model that hangs finishes nothing, so what is still inside must count too.
                mark.stalled_since_ns = min(before.stalled_since_ns, now_ns)
                stalled += mark.outstanding
                total_ns += mark.outstanding * (now_ns - mark.stalled_since_ns)
        shown = (1 + total_ns / max(1, succeeded + stalled) / _KNEE_NS) ** -0.5
        if stalled and not succeeded:  # These will take longer than they have so far.
            shown = min(shown, self._pace)
        self._pace += _STEP * (shown - self._pace)
        self._timers.wake_at(self, now_ns + SAMPLE_NS)

    def _health(self) -> float:
        wanted = lost = 0
        for pool in self._pools():
            size = len(pool.source.instances)
            wanted += size
            # One that sleeps, or is waking, has lost nothing. One that a reload adds is not due.
            instances = [
                one
                for one in pool.instances
                if one.restarts.restart_on_failure and not one.retiring
            ]
            down = sum(
                not one.working and bool(one.restarts.last_error or one.restarts.device_error)
                for one in instances
            )
            down += sum(one.working and one.runner.is_slow for one in instances)
            lost += size if pool.paused else min(size, down)
        return 1 - lost / wanted if wanted else 1.0

    def _pools(self) -> Iterator[WorkerPool]:
        """An ensemble's work is counted in its steps."""
        for model in self._models.values():
            yield from (one for one in model.serving.values() if isinstance(one, WorkerPool))


def _mark(pool: WorkerPool) -> _Mark:
    """Failures are left out, or a server that refuses at once would look the fastest."""
    counts = pool.statistics
    if pool.spec.decoupled:  # How long a stream lasts is up to its client. Only the wait is ours.
        return _Mark(counts.successes.count, counts.queue_ns, counts.executions, pool.pending)
    running = sum(instance.busy for instance in pool.instances)
    outstanding = pool.pending + running
    return _Mark(counts.successes.count, counts.request_ns, counts.executions, outstanding)

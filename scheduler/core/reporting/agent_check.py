"""What the server tells HAProxy's agent check: whether to send it requests, and what share.

The weight is *health* times *speed*, both from 0 to 1. Health is the share of instances that work,
times the share of frontends that respond. Speed falls with the square root of the time that
requests take here.

The square root keeps the weight from oscillating. A higher weight attracts more traffic, and the
time grows at most in proportion to that. So the feedback loop through HAProxy has a gain of at most
a half, and settles.
"""

from collections.abc import Iterator, Mapping
from typing import Final

from msgspec import Struct

from shoal.scheduler.core.catalog import CatalogPublisher
from shoal.scheduler.core.clients.heartbeats import Heartbeats
from shoal.scheduler.core.models.lifecycle import ModelLifecycle
from shoal.scheduler.core.pools.pool import WorkerPool, pools_among
from shoal.scheduler.core.timers import MILLISECOND_NS, NEVER, Timers

SAMPLE_INTERVAL_NS: Final = 500 * MILLISECOND_NS
_SMOOTHING: Final = 0.2  # Each sample moves the speed this share of the way to what it measured.
_REFERENCE_LATENCY_NS: Final = 50 * MILLISECOND_NS  # Times well below this hardly lower the speed.


class _PoolSample(Struct):
    """One worker pool's counters at one moment."""

    succeeded: int
    spent_ns: int  # The total time that those requests took.
    executions: int
    outstanding: int  # The requests that are queued, plus one for each busy instance.
    stalled_since_ns: int = NEVER  # Since when the pool has had work without finishing a batch.


class AgentCheck:
    """Samples the counters on a timer, so that it adds nothing to the request path."""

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
        self._samples: dict[int, _PoolSample] = {}  # The latest, by the generation's id.
        self._speed = 1.0
        self._timers.wake(self)

    def reply(self) -> str:
        """Return the line for HAProxy. It is complete, since HAProxy keeps what a line omits."""
        if not self._heartbeats.responsive_share():
            return f"down drain {self.weight()}%\n"
        return f"up {'drain' if self._catalog.unready_reasons() else 'ready'} {self.weight()}%\n"

    def weight(self) -> int:
        """Return the weight in per cent."""
        health = self._health() * self._heartbeats.responsive_share()
        return max(1, round(100 * health * self._speed))  # To HAProxy, 0% is a drain.

    def advance(self, now_ns: int) -> None:
        earlier, self._samples = self._samples, {}
        succeeded = stalled = total_ns = 0
        for pool in self._pools():
            sample = self._samples[pool.id] = _sample(pool)
            before = earlier.get(pool.id, sample)
            succeeded += sample.succeeded - before.succeeded
            total_ns += sample.spent_ns - before.spent_ns
            if sample.outstanding and sample.executions == before.executions:
                # A model that hangs finishes nothing, so its waiting requests must count too.
                sample.stalled_since_ns = min(before.stalled_since_ns, now_ns)
                stalled += sample.outstanding
                total_ns += sample.outstanding * (now_ns - sample.stalled_since_ns)
        measured = (1 + total_ns / max(1, succeeded + stalled) / _REFERENCE_LATENCY_NS) ** -0.5
        if stalled and not succeeded:  # Their final times will be longer, so do not speed up.
            measured = min(measured, self._speed)
        self._speed += _SMOOTHING * (measured - self._speed)
        self._timers.wake_at(self, now_ns + SAMPLE_INTERVAL_NS)

    def _health(self) -> float:
        """Return the share of the configured instances that have not failed or stalled."""
        wanted = lost = 0
        for pool in self._pools():
            size = len(pool.source.instances)
            wanted += size
            # Only an instance that has loaded before can be down. So an idle model that has stopped
            # its workers counts as healthy, and so does one to which a reload is adding instances.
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
        """Yield the serving pools. Ensembles are left out, since their steps count their work."""
        for model in self._models.values():
            yield from pools_among(model.serving.values())


def _sample(pool: WorkerPool) -> _PoolSample:
    """Count successes only, or a server that refuses at once would look the fastest."""
    counts = pool.statistics
    # A stream lasts as long as its client likes, so only the time in the queue counts.
    if pool.spec.decoupled:
        return _PoolSample(counts.successes.count, counts.queue_ns, counts.executions, pool.pending)
    running = sum(instance.busy for instance in pool.instances)
    outstanding = pool.pending + running
    return _PoolSample(counts.successes.count, counts.request_ns, counts.executions, outstanding)

"""`shoal.idle_unload_secs`: an idle model's workers stop, and its next request starts them."""

from typing import Protocol

from shoal.config.model import ModelSource
from shoal.log.records import Subject
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.timers import SECOND_NS, Timers


class IdlePool(Protocol):
    """The part of `WorkerPool` that an `IdleUnloader` uses."""

    label: str
    subject: Subject
    source: ModelSource
    closed: bool
    paused: bool

    @property
    def pending(self) -> int: ...

    @property
    def has_instances(self) -> bool: ...

    @property
    def in_use(self) -> bool: ...

    @property
    def last_active_ns(self) -> int: ...

    def retire_all(self) -> None: ...

    def resume(self) -> None: ...

    def review(self) -> None: ...


class IdleUnloader:
    """Puts one pool to sleep, and wakes it. To clients, a pool that is asleep is still ready."""

    def __init__(self, pool: IdlePool, timers: Timers, outbox: Outbox) -> None:
        self.asleep = False
        self._pool = pool
        self._timers = timers
        self._outbox = outbox
        # Idle time counts from this or the pool's last activity, whichever is later.
        self._since_ns = 0

    def reset_idle_time(self) -> None:
        """The pool's settings or instances have changed. Count its idle time from now."""
        self._since_ns = self._timers.now_ns
        self._timers.wake(self)

    def advance(self, now_ns: int) -> None:
        pool = self._pool
        if pool.closed or pool.paused:
            return
        limit_ns = pool.source.options.idle_unload_ns
        if self.asleep and limit_ns and not pool.pending:
            return  # No request wants the workers yet.
        # A reload that began while the pool was asleep leaves it awake, but with no instances.
        if self.asleep or not pool.has_instances:
            self.asleep = False
            self._outbox.info(f"{pool.label} is wanted again: starting its workers", pool.subject)
            pool.resume()
        elif limit_ns:
            due_ns = max(self._since_ns, pool.last_active_ns) + limit_ns
            if now_ns < due_ns:
                self._timers.wake_at(self, due_ns)
            elif pool.in_use:
                self._timers.wake_at(self, now_ns + limit_ns)
            else:
                self.asleep = True
                idle = f"has been idle for {limit_ns / SECOND_NS:g} s"
                self._outbox.info(f"{pool.label} {idle}: stopping its workers", pool.subject)
                pool.retire_all()
        pool.review()

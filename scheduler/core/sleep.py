"""`shoal.idle_unload_secs`: an idle model's workers stop, and its next request starts them."""

from typing import TYPE_CHECKING

from shoal.scheduler.core.agenda import SECOND_NS
from shoal.scheduler.core.instance import Phase
from shoal.scheduler.core.services import Services

if TYPE_CHECKING:
    from shoal.scheduler.core.pool import Pool


class Sleep:
    """To clients, a pool that sleeps is as ready as ever."""

    def __init__(self, pool: "Pool", services: Services) -> None:
        self.asleep = False
        self._pool = pool
        self._agenda = services.agenda
        self._outbox = services.outbox
        self._models = services.directory.models
        self._since_ns = 0

    def restart(self) -> None:
        """The pool's settings or instances have been changed. Count its idle time from now."""
        self._since_ns = self._agenda.now_ns
        self._agenda.wake(self)

    def advance(self, now_ns: int) -> None:
        pool = self._pool
        if pool.closed or pool.paused:
            return
        limit_ns = pool.source.options.idle_unload_ns
        if self.asleep and limit_ns and not pool.pending:
            return
        # A reload that began while it slept leaves it with no instances, though it has woken.
        if self.asleep or all(instance.retiring for instance in pool.instances):
            self.asleep = False
            self._outbox.info(f"{pool.label} is wanted again: starting its workers", pool.subject)
            pool.resume()
        elif limit_ns:
            due_ns = max(self._since_ns, pool.dispatcher.active_ns) + limit_ns
            if now_ns < due_ns:
                self._agenda.wake_at(self, due_ns)
            elif self._occupied():
                self._agenda.wake_at(self, now_ns + limit_ns)
            else:
                self.asleep = True
                idle = f"has been idle for {limit_ns / SECOND_NS:g} s"
                self._outbox.info(f"{pool.label} {idle}: stopping its workers", pool.subject)
                pool.keep_only(())
        pool.review()

    def _occupied(self) -> bool:
        pool = self._pool
        if pool.pending or pool.dispatcher.has_sequences or self._models[pool.source.name].pending:
            return True
        return any(
            instance.phase is not Phase.IDLE or instance.streams.open or instance.caller.jobs
            for instance in pool.instances
            if not instance.retiring
        )

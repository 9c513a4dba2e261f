"""Finds calls between models that wait for each other, and fails one so that the rest can end.

A worker waits for its calls; a queued call, for any of its model's workers; a running one, for
its worker or its ensemble's steps. What is left after striking out all that can move is stuck.
"""

from collections.abc import Iterator
from typing import Final

from shoal.config.errors import Code
from shoal.ipc.messages import Failure
from shoal.scheduler.core.agenda import MILLISECOND_NS, SECOND_NS
from shoal.scheduler.core.ensembles.flow import Flow
from shoal.scheduler.core.instance import Instance, Phase
from shoal.scheduler.core.job import Job
from shoal.scheduler.core.pool import Pool
from shoal.scheduler.core.services import Services
from shoal.scheduler.core.streams import Streams

CHECK_INTERVAL_NS: Final = 100 * MILLISECOND_NS
# A call from one of a model's own threads may or may not hold up its batch, and a stream may or
# may not depend on it. After this long with no movement, they are taken to.
DOUBT_NS: Final = 5 * SECOND_NS

_Waiter = Instance | Job


class Deadlocks:
    def __init__(self, services: Services) -> None:
        self._agenda = services.agenda
        self._outbox = services.outbox
        self._directory = services.directory

    def watch(self) -> None:
        self._agenda.wake_at(self, self._agenda.now_ns + CHECK_INTERVAL_NS)

    def advance(self, now_ns: int) -> None:
        generations = (g for m in self._directory.models.values() for g in m.generations())
        pools = {g.dispatcher: g for g in generations if isinstance(g, Pool) and g.prepared}
        callers = [one for pool in pools.values() for one in pool.instances if one.caller.jobs]
        if not callers:
            return
        self.watch()
        waits: dict[_Waiter, list[_Waiter]] = {}
        queued: dict[Job, Pool] = {}
        frontier: list[_Waiter] = list(callers)
        while frontier:
            waiter = frontier.pop()
            if waiter in waits:
                continue
            if isinstance(waiter, Job) and waiter.queue is not None:
                pool = queued[waiter] = next(p for d, p in pools.items() if d is waiter.queue)
                crew = [one for one in pool.instances if not one.retiring]
                waits[waiter] = list(crew) if all(one.phase is Phase.BUSY for one in crew) else []
            else:
                waits[waiter] = list(_awaited(waiter, now_ns))
            frontier += waits[waiter]
        stuck = _stuck(waits, queued)
        for job in sorted(queued, key=lambda job: -job.arrived_ns):
            if job in stuck and _on_a_cycle(job, waits, stuck):
                self._break(job, queued[job])
                return

    def _break(self, job: Job, pool: Pool) -> None:
        message = (
            f"deadlock: every instance of {pool.label} is waiting, through calls between models, "
            "for this call to it; break the cycle, or give the model more instances"
        )
        self._outbox.error(message)
        pool.dispatcher.withdraw(job, Failure(message, Code.INTERNAL))


def _awaited(waiter: _Waiter, now_ns: int) -> Iterator[_Waiter]:
    if isinstance(waiter, Instance):
        since_ns = waiter.batch.started_ns if waiter.batch else 0
        for call, job in waiter.caller.jobs.items():
            certain = call in waiter.caller.blocking and job.arrived_ns >= since_ns
            if certain or now_ns - max(job.arrived_ns, since_ns) >= DOUBT_NS:
                yield job
    elif isinstance(waiter.runner, Flow):
        yield from waiter.runner.steps
    elif isinstance(waiter.runner, Streams):
        stream = waiter.runner.open.get(waiter.infer.ticket)
        if stream is None or now_ns - stream.heard_ns >= DOUBT_NS:
            yield waiter.runner.instance


def _stuck(waits: dict[_Waiter, list[_Waiter]], queued: dict[Job, Pool]) -> set[_Waiter]:
    stuck = {waiter for waiter, awaited in waits.items() if awaited}
    while free := {
        waiter
        for waiter in stuck
        if not (all if waiter in queued else any)(one in stuck for one in waits[waiter])
    }:
        stuck -= free
    return stuck


def _on_a_cycle(job: Job, waits: dict[_Waiter, list[_Waiter]], stuck: set[_Waiter]) -> bool:
    seen: set[_Waiter] = set()
    frontier = list(waits[job])
    while frontier and job not in seen:
        waiter = frontier.pop()
        if waiter in stuck and waiter not in seen:
            seen.add(waiter)
            frontier += waits[waiter]
    return job in seen

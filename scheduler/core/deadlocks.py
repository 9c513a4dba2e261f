"""Finds calls between models that wait for each other, and fails one so that the rest can end.

A worker waits for its calls, or for those who hold its resources; a queued call, for any of its
model's workers; a running one, for its worker, its pieces, or its ensemble's steps and their slots.
What is left after striking out all that can move is stuck.
"""

from collections.abc import Iterator, Sequence
from typing import Final

from msgspec import Struct

from shoal.errors import Code
from shoal.ipc.messages.base import Failure
from shoal.log.records import NO_SUBJECT, Subject
from shoal.scheduler.core.agenda import MILLISECOND_NS, SECOND_NS
from shoal.scheduler.core.ensembles.flow import Flow
from shoal.scheduler.core.ensembles.slots import Slots
from shoal.scheduler.core.gates.splitting import Split
from shoal.scheduler.core.instance import Instance, Phase
from shoal.scheduler.core.job import Job, Queue
from shoal.scheduler.core.pool import Pool
from shoal.scheduler.core.services import Services
from shoal.scheduler.core.streams import Streams

CHECK_INTERVAL_NS: Final = 100 * MILLISECOND_NS
# A call from one of a model's own threads may or may not hold up its batch, and a stream may or
# may not depend on it. After this long with no movement, they are taken to.
DOUBT_NS: Final = 5 * SECOND_NS

_Waiter = Instance | Job | Slots


class _Wait(Struct):
    awaited: list[_Waiter]
    either: bool = False  # Whether one of them is enough.


class Deadlocks:
    def __init__(self, services: Services) -> None:
        self._agenda = services.agenda
        self._outbox = services.outbox
        self._directory = services.directory
        self._limiter = services.limiter

    def watch(self) -> None:
        self._agenda.wake_at(self, self._agenda.now_ns + CHECK_INTERVAL_NS)

    def advance(self, now_ns: int) -> None:
        generations = (g for m in self._directory.models.values() for g in m.generations())
        pools: dict[Queue, Pool] = {
            one.dispatcher: one for one in generations if isinstance(one, Pool) and one.prepared
        }
        frontier: list[_Waiter] = [
            one for pool in pools.values() for one in pool.instances if one.caller.jobs
        ]
        if frontier:
            self.watch()
        waits: dict[_Waiter, _Wait] = {}
        while frontier:
            if (waiter := frontier.pop()) not in waits:
                waits[waiter] = self._wait_of(waiter, pools, now_ns)
                frontier += waits[waiter].awaited
        stuck = _stuck(waits)
        # A client's own request may be on a cycle, but made none.
        jobs = [one for one in waits if isinstance(one, Job) and one in stuck and one.called]
        for job in sorted(jobs, key=lambda job: -job.arrived_ns):
            if job.queue is not None and _leads_to(job, waits[job].awaited, waits, stuck):
                self._withdraw(job, pools[job.queue])
                return
            flow = job.runner
            if isinstance(flow, Flow) and _leads_to(job, flow.awaited_slots, waits, stuck):
                subject = f"every request at a step of {flow.label}"
                flow.abort(self._failure(subject, "raise its max_inflight_requests"))
                return
            if isinstance(flow, Flow) and _leads_to(job, flow.earlier_requests, waits, stuck):
                subject = f"an earlier request of its sequence in {flow.label}"
                flow.abort(self._failure(subject, "give the call another correlation id"))
                return

    def _wait_of(self, waiter: _Waiter, pools: dict[Queue, Pool], now_ns: int) -> _Wait:
        if isinstance(waiter, Instance):
            if waiter.phase is Phase.IDLE and waiter.blocked:
                return _Wait(list(self._limiter.blockers(waiter)), either=True)
            return _Wait(list(_awaited_calls(waiter, now_ns)))
        if isinstance(waiter, Slots):
            return _Wait(list(waiter.holders) if waiter.full else [], either=True)
        if waiter.queue is not None:
            return self._wait_in_queue(waiter, pools[waiter.queue])
        runner = waiter.runner
        if isinstance(runner, Flow):
            return _Wait([*runner.steps, *runner.awaited_slots, *runner.earlier_requests])
        if isinstance(runner, Split):
            return _Wait(list(runner.steps))
        if isinstance(runner, Streams):
            stream = runner.open.get(waiter.infer.ticket)
            if stream is None or now_ns - stream.heard_ns >= DOUBT_NS:
                return _Wait([runner.instance])
        return _Wait([])

    def _wait_in_queue(self, job: Job, pool: Pool) -> _Wait:
        host = pool.dispatcher.host_of(job)
        if pool.paused and host is None:  # No worker starts until all the old ones have exited.
            generations = self._directory.models[pool.source.name].generations()
            return _Wait([one for each in generations for one in each.instances if one.retiring])
        crew = [host] if host else [one for one in pool.instances if not one.retiring]
        occupied = all(one.phase in (Phase.BUSY, Phase.LOADING) or one.blocked for one in crew)
        return _Wait(list(crew) if occupied else [], either=True)

    def _withdraw(self, job: Job, pool: Pool) -> None:
        hint = "give the model more instances"
        if any(one.blocked for one in pool.instances):
            hint = "do not let a model claim the rate limiter's resources that its callees need"
        failure = self._failure(f"every instance of {pool.label}", hint, pool.subject)
        pool.dispatcher.withdraw(job, failure)

    def _failure(self, subject: str, hint: str, about: Subject = NO_SUBJECT) -> Failure:
        message = (
            f"deadlock: {subject} is waiting, through calls between models, for this call to it; "
            f"break the cycle, or {hint}"
        )
        self._outbox.error(message, about)
        return Failure(message, Code.INTERNAL)


def _awaited_calls(instance: Instance, now_ns: int) -> Iterator[Job]:
    since_ns = instance.batch.started_ns if instance.batch else 0
    for call, job in instance.caller.jobs.items():
        certain = call in instance.caller.blocking and job.arrived_ns >= since_ns
        if not job.cancelled and (certain or now_ns - max(job.arrived_ns, since_ns) >= DOUBT_NS):
            yield job


def _stuck(waits: dict[_Waiter, _Wait]) -> set[_Waiter]:
    stuck = {waiter for waiter, wait in waits.items() if wait.awaited}

    def can_move(wait: _Wait) -> bool:
        return (any if wait.either else all)(one not in stuck for one in wait.awaited)

    while free := {waiter for waiter in stuck if can_move(waits[waiter])}:
        stuck -= free
    return stuck


def _leads_to(
    job: Job, starts: Sequence[_Waiter], waits: dict[_Waiter, _Wait], stuck: set[_Waiter]
) -> bool:
    seen: set[_Waiter] = set()
    frontier = list(starts)
    while frontier and job not in seen:
        waiter = frontier.pop()
        if waiter in stuck and waiter not in seen:
            seen.add(waiter)
            frontier += waits[waiter].awaited
    return job in seen

"""A busy worker may hold its next batch, and start it without waiting for the scheduler.

That batch is still queued until it starts. If anything happens to one of its jobs, or another
instance could take it sooner, it is recalled and goes back to the front of the queue. A recall can
cross the worker's start; the jobs that have gone elsewhere by then run as *ghosts*, whose results
are dropped. The worker is lent the inputs for that reason.

A job of a model that is not repeatable may not run twice. After a recall it can still be refused or
cancelled, but it goes nowhere else until the worker has said whether it started.
"""

from msgspec import Struct

from shoal.ipc.messages.batches import RecallNext, RunNext
from shoal.ipc.shm.pieces import blocks_of
from shoal.scheduler.core.memory.ledger import Ledger
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.queues.backlog import Backlog
from shoal.scheduler.core.queues.worker import Worker
from shoal.scheduler.core.requests.job import Job, JobQueue


class _Sent(Struct):
    worker: Worker
    jobs: list[Job]
    recalled: bool = False


class BatchesAhead:
    def __init__(
        self, backlog: Backlog, owner: JobQueue, repeatable: bool, outbox: Outbox, ledger: Ledger
    ) -> None:
        self.sent: dict[Worker, _Sent] = {}  # At most one for each running batch.
        self.staged: dict[Job, _Sent] = {}  # Those that cannot be chosen for another batch.
        self._repeatable = repeatable
        self._backlog = backlog
        self._owner = owner
        self._ledger = ledger
        self._outbox = outbox

    def send(self, worker: Worker, jobs: list[Job]) -> None:
        sent = self.sent[worker] = _Sent(worker, jobs)
        self._backlog.stage(jobs)
        for job in jobs:
            self.staged[job] = sent
            self._ledger.lend(worker.peer, job.infer.inputs)
        self._outbox.send(worker.peer, RunNext(worker.batches_started, [job.infer for job in jobs]))

    def recall(self, job: Job) -> None:
        """Call it before the job leaves the queue."""
        if sent := self.staged.get(job):
            self._recall(sent)
            self._unstage(sent, [job])

    def recall_any(self) -> bool:
        job = next(iter(self.staged), None)
        if job is not None:
            self.recall(job)
        return job is not None

    def recall_all(self) -> None:
        for sent in self.sent.values():
            self._recall(sent)

    def recall_from(self, worker: Worker) -> None:
        if sent := self.sent.get(worker):
            self._recall(sent)

    def forget(self, worker: Worker) -> list[Job]:
        """Return the jobs that it may have started unheard. Its loans end when it exits."""
        sent = self.sent.pop(worker, None)
        jobs = self._unstage(sent, sent.jobs) if sent else []
        return jobs if sent and sent.recalled else []

    def settle(self, worker: Worker, started: bool) -> list[Job]:
        """The worker has ended a batch. Return the jobs that it has gone on to."""
        sent = self.sent[worker]
        jobs = []
        if started and sent.recalled:
            jobs = list(map(self._reclaim, sent.jobs))
        elif started:
            jobs = sent.jobs
            self._backlog.remove(jobs, staged=True)
            for job in jobs:
                del self.staged[job]
        self.forget(worker)
        if blocks := blocks_of(tensor for job in sent.jobs for tensor in job.infer.inputs):
            self._ledger.acknowledge(worker.peer, blocks)
        return jobs

    def _reclaim(self, job: Job) -> Job:
        if job.queue is not self._owner:
            self._ledger.hold(job.infer.inputs)
            return Job(job.infer, job.client, job.arrived_ns, answered=True)
        self.recall(job)  # It may have been sent to another since.
        self._backlog.remove([job])
        return job

    def _recall(self, sent: _Sent) -> None:
        if not sent.recalled:
            sent.recalled = True
            self._outbox.send(sent.worker.peer, RecallNext())
            if self._repeatable:
                self._unstage(sent, sent.jobs)

    def _unstage(self, sent: _Sent, jobs: list[Job]) -> list[Job]:
        jobs = [job for job in jobs if self.staged.get(job) is sent]
        self._backlog.unstage(jobs)
        for job in jobs:
            del self.staged[job]
        return jobs

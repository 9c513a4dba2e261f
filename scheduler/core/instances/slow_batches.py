"""Notices a batch that holds its inputs for long, or runs so long that its model may be stuck."""

from typing import Final, Protocol

from shoal.ipc.reports.models import Statistics
from shoal.scheduler.core.events import LogStack
from shoal.scheduler.core.instances.life import WorkerLife
from shoal.scheduler.core.instances.owner import InstanceLog, InstanceOwner
from shoal.scheduler.core.instances.streams import StreamTracker
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.queues.worker import Batch
from shoal.scheduler.core.requests.job import Job
from shoal.scheduler.core.requests.queue_space import QueueSpace
from shoal.scheduler.core.timers import SECOND_NS, Timers

INTERVAL_NS: Final = SECOND_NS // 2
MIN_SLOW_NS: Final = 5 * SECOND_NS
FIRST_BATCH_NS: Final = 60 * SECOND_NS  # With nothing to compare it with. It may compile kernels.
TIMES_USUAL: Final = 20


class HasBatch(Protocol):
    batch: Batch | None


class SlowBatchWatch:
    """Looks at one instance at intervals while it has work, so that a batch costs it nothing."""

    def __init__(
        self,
        runner: HasBatch,
        streams: StreamTracker,
        owner: InstanceOwner,
        life: WorkerLife,
        log: InstanceLog,
        timers: Timers,
        outbox: Outbox,
        queue_space: QueueSpace,
    ) -> None:
        self.is_on = False
        self.is_slow = False
        self._runner = runner
        self._streams = streams
        self._owner = owner
        self._life = life
        self._log = log
        self._timers = timers
        self._outbox = outbox
        self._space = queue_space
        self._counted_bytes = 0
        self._reported: Job | None = None  # The first job of the latest batch that was logged.

    def start(self) -> None:
        self.is_on = True
        self._timers.wake_at(self, self._timers.now_ns + INTERVAL_NS)

    def stop(self) -> None:
        self.is_on, self.is_slow, self._reported = False, False, None
        self._timers.cancel(self)
        self._count_inputs(0)

    def advance(self, now_ns: int) -> None:
        batch = self._runner.batch
        is_long = batch is not None and now_ns - batch.started_ns >= INTERVAL_NS
        jobs = batch.jobs if batch is not None and is_long else ()
        self._count_inputs(sum(job.infer.size_bytes for job in jobs))
        if (oldest := self._oldest_work()) is None:
            self.stop()
            return
        self._judge(*oldest, now_ns)
        self.start()

    def _oldest_work(self) -> tuple[list[Job], int] | None:
        """Its requests, and when it last moved. A decoupled stream may rightly be silent."""
        streams = self._streams.open
        if streams and not self._owner.spec.decoupled:  # Its batches overlap.
            first = next(iter(streams.values()))
            jobs = [one.job for one in streams.values() if one.leader is first.leader]
            return jobs, first.moved_ns
        if (batch := self._runner.batch) is None:
            return None
        own = (streams.get(job.infer.ticket) for job in batch.jobs)
        return batch.jobs, max([batch.started_ns, *(one.moved_ns for one in own if one)])

    def _judge(self, jobs: list[Job], moved_ns: int, now_ns: int) -> None:
        waited_ns = now_ns - moved_ns
        self.is_slow = False
        if waited_ns < MIN_SLOW_NS or not self._life.serving:
            return
        usual = usual_ns(self._owner.statistics)
        self.is_slow = waited_ns >= (FIRST_BATCH_NS if usual is None else TIMES_USUAL * usual)
        if self.is_slow and self._reported is not jobs[0]:
            self._reported = jobs[0]
            text = f"{self._log.label}: a batch has run for {waited_ns // SECOND_NS} s"
            if usual is not None:
                text += f", and they usually take {usual / SECOND_NS:.3g} s"
            self._log.warning(text, jobs)
            self._outbox.do(LogStack(self._life.peer))

    def _count_inputs(self, size_bytes: int) -> None:
        if size_bytes != self._counted_bytes:
            self._space.count_running(size_bytes - self._counted_bytes)
            self._counted_bytes = size_bytes


def usual_ns(statistics: Statistics) -> int | None:
    """The mean time of the slowest size of batch. None until a request has succeeded."""
    if not statistics.successes.count:
        return None
    # A batch that overlaps others counts only among the successes with its whole time.
    totals = (statistics.successes, *statistics.batches.values())
    return max((one.input_ns + one.infer_ns + one.output_ns) // one.count for one in totals)

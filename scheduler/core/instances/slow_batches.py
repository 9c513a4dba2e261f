"""Watches one worker for batches that take long.

The inputs of a long batch reduce the room for queued requests (`QueueSpace.count_running`). A batch
that takes far longer than usual is *slow*: its model may be stuck. The worker's stack is then
logged, and the server's weight for HAProxy falls. Nothing is killed here, since that is up to the
execution timeout.
"""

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

INTERVAL_NS: Final = SECOND_NS // 2  # How often a worker that has work is checked.
MIN_SLOW_NS: Final = 5 * SECOND_NS  # No batch counts as slow before this time.
# The limit while no usual time is known. It is long because a first batch may compile kernels.
FIRST_BATCH_NS: Final = 60 * SECOND_NS
TIMES_USUAL: Final = 20  # A batch is slow once it has taken this many times the usual time.


class HasBatch(Protocol):
    """The `BatchRunner`, as the watch sees it."""

    batch: Batch | None


class SlowBatchWatch:
    """Checks one worker at intervals while it has work, which spares each batch a timer."""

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
        self._counted_bytes = 0  # The inputs that have been reported to the `QueueSpace`.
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
        self._check_duration(*oldest, now_ns)
        self.start()

    def _oldest_work(self) -> tuple[list[Job], int] | None:
        """Return the jobs of the oldest unfinished batch, and when it last made progress.

        The streams of a decoupled model do not count, since they may rightly be silent. Any other
        model has streams only if its batches overlap, and each is then a request of an unfinished
        batch.
        """
        streams = self._streams.open
        if streams and not self._owner.spec.decoupled:
            first = next(iter(streams.values()))
            jobs = [
                one.job for one in streams.values() if one.first_in_batch is first.first_in_batch
            ]
            return jobs, first.progress_ns
        if (batch := self._runner.batch) is None:
            return None
        own = (streams.get(job.infer.ticket) for job in batch.jobs)
        return batch.jobs, max([batch.started_ns, *(one.progress_ns for one in own if one)])

    def _check_duration(self, jobs: list[Job], progress_ns: int, now_ns: int) -> None:
        """Decide whether the batch is slow, and log it the first time that it is."""
        waited_ns = now_ns - progress_ns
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
    # If batches overlap, their whole time appears only in the totals of successful requests.
    totals = (statistics.successes, *statistics.batches.values())
    return max((one.input_ns + one.infer_ns + one.output_ns) // one.count for one in totals)

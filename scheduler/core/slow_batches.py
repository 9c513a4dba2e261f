"""Notices a batch that holds its inputs for long, or runs so long that its model may be stuck."""

from typing import TYPE_CHECKING, Final

from shoal.ipc.reports.models import Statistics
from shoal.scheduler.core.agenda import SECOND_NS
from shoal.scheduler.core.events import LogStack
from shoal.scheduler.core.job import Job
from shoal.scheduler.core.services import Services

if TYPE_CHECKING:
    from shoal.scheduler.core.instance import Instance

INTERVAL_NS: Final = SECOND_NS // 2
MIN_SLOW_NS: Final = 5 * SECOND_NS
FIRST_BATCH_NS: Final = 60 * SECOND_NS  # With nothing to compare it with. It may compile kernels.
TIMES_USUAL: Final = 20


class BatchWatch:
    """Looks at one instance at intervals while it has work, so that a batch costs it nothing."""

    def __init__(self, instance: "Instance", services: Services) -> None:
        self.is_on = False
        self.is_slow = False
        self._instance = instance
        self._agenda = services.agenda
        self._outbox = services.outbox
        self._space = services.queue_space
        self._counted_bytes = 0
        self._reported: Job | None = None  # The first of the latest batch that was logged.

    def start(self) -> None:
        self.is_on = True
        self._agenda.wake_at(self, self._agenda.now_ns + INTERVAL_NS)

    def stop(self) -> None:
        self.is_on, self.is_slow, self._reported = False, False, None
        self._agenda.cancel(self)
        self._count_inputs(0)

    def advance(self, now_ns: int) -> None:
        batch = self._instance.batch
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
        instance = self._instance
        streams = instance.streams.open
        if streams and not instance.owner.spec.decoupled:  # Its batches overlap.
            first = next(iter(streams.values()))
            jobs = [one.job for one in streams.values() if one.leader is first.leader]
            return jobs, first.heard_ns
        if (batch := instance.batch) is None:
            return None
        own = (streams.get(job.infer.ticket) for job in batch.jobs)
        return batch.jobs, max([batch.started_ns, *(one.heard_ns for one in own if one)])

    def _judge(self, jobs: list[Job], moved_ns: int, now_ns: int) -> None:
        instance, waited_ns = self._instance, now_ns - moved_ns
        self.is_slow = False
        if waited_ns < MIN_SLOW_NS or not instance.serving:
            return
        usual = usual_ns(instance.owner.statistics)
        self.is_slow = waited_ns >= (FIRST_BATCH_NS if usual is None else TIMES_USUAL * usual)
        if self.is_slow and self._reported is not jobs[0]:
            self._reported = jobs[0]
            text = f"{instance.label}: a batch has run for {waited_ns // SECOND_NS} s"
            if usual is not None:
                text += f", and they usually take {usual / SECOND_NS:.3g} s"
            self._outbox.warning(text, instance.subject(jobs))
            self._outbox.do(LogStack(instance.peer))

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

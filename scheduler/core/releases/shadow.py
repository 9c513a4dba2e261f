"""Sends copies of requests to a new release, and adds up how its answers differ from the old's."""

from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from shoal.ipc.messages.inference import OutputsCompared, Reply
from shoal.ipc.reports.rollouts import OutputDifference, OutputReport, ShadowReport
from shoal.scheduler.core.clients.frontend import FrontendClient
from shoal.scheduler.core.limits import Limits
from shoal.scheduler.core.memory.ledger import Ledger
from shoal.scheduler.core.requests.job import Job, JobClient, RouteTable

# While this many are unfinished, no more are made. They may also hold a quarter of a queue's bytes.
MAX_OPEN_COPIES: Final = 64


class _Pair(Struct, eq=False):
    """Stands in for the client of a request and of its copy. It holds the outputs of both."""

    shadow: "Shadow"
    frontend: FrontendClient
    original: Job
    copy: Job | None = None
    replies: dict[Job, Reply] = {}
    size_bytes: int = 0

    def deliver(self, job: Job, reply: Reply) -> None:
        self.shadow.answered(self, job, reply)


class _Totals(Struct):
    """Of one output, over the requests in which it differed."""

    different: int = 0
    measured: int = 0  # Those in which both releases gave numbers, in the same shape.
    max_abs: float = 0
    sum_of_means: float = 0

    def add(self, difference: OutputDifference) -> None:
        self.different += 1
        if difference.max_abs is not None and difference.mean_abs is not None:
            self.measured += 1
            self.max_abs = max(self.max_abs, difference.max_abs)
            self.sum_of_means += difference.mean_abs


class Shadow:
    def __init__(self, limits: Limits, ledger: Ledger) -> None:
        self.finished = 0  # The copies that have been compared, or could not be.
        self._limits = limits
        self._ledger = ledger
        self._pairs: dict[_Pair, None] = {}
        self._compared = self._different = 0
        self._outputs: dict[str, _Totals] = {}

    @property
    def has_room(self) -> bool:
        held_bytes = sum(pair.size_bytes for pair in self._pairs)
        limit_bytes = self._limits.queue_bytes // 4
        return len(self._pairs) < MAX_OPEN_COPIES and held_bytes < limit_bytes

    def copy(self, job: Job, generation: int, table: RouteTable) -> Job:
        """Return a copy for the caller to submit, besides the job itself."""
        assert isinstance(job.client, FrontendClient)
        pair = _Pair(self, job.client, job, size_bytes=job.infer.size_bytes)
        details = job.infer.details and replace(job.infer.details, trace=None)
        client: JobClient = pair
        infer = replace(job.infer, generation=generation, details=details)
        pair.copy = Job(infer, client, job.arrived_ns, table)
        job.client = client
        self._pairs[pair] = None
        return pair.copy

    def answered(self, pair: _Pair, job: Job, reply: Reply) -> None:
        self._ledger.hold(reply.outputs)
        pair.replies[job] = reply
        pair.size_bytes += sum(tensor.size_bytes for tensor in reply.outputs)
        if job is pair.original:
            pair.frontend.deliver(job, reply)
        if len(pair.replies) < 2:
            return
        assert pair.copy is not None
        old, new = pair.replies[pair.original], pair.replies[pair.copy]
        if old.failure or new.failure or pair.original.cancelled or pair.copy.cancelled:
            self._finish(pair, None)
        else:
            pair.frontend.compare(old.outputs, new.outputs, lambda got: self._finish(pair, got))
        self._ledger.release([*old.outputs, *new.outputs])

    def cancel(self) -> None:
        for pair in list(self._pairs):
            assert pair.copy is not None
            pair.copy.cancel()

    def report(self) -> ShadowReport:
        outputs = [
            OutputReport(
                name,
                totals.different,
                totals.max_abs if totals.measured else None,
                totals.sum_of_means / totals.measured if totals.measured else None,
            )
            for name, totals in sorted(self._outputs.items())
        ]
        return ShadowReport(self._compared, self._different, outputs)

    def _finish(self, pair: _Pair, compared: OutputsCompared | None) -> None:
        del self._pairs[pair]
        self.finished += 1
        if compared is not None:
            self._compared += 1
            self._different += bool(compared.differences)
            for difference in compared.differences:
                self._outputs.setdefault(difference.name, _Totals()).add(difference)

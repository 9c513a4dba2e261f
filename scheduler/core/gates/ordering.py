"""`preserve_ordering`: a response waits for those of earlier requests of its priority."""

from collections import OrderedDict
from typing import Final

from msgspec import Struct

from shoal.errors import Code
from shoal.ipc.credit import WINDOW_BYTES, cost_bytes
from shoal.ipc.messages.inference import Reply
from shoal.ipc.reports.models import Refusal
from shoal.scheduler.core.gates.context import GateContext
from shoal.scheduler.core.limits import Limits
from shoal.scheduler.core.memory.ledger import Ledger
from shoal.scheduler.core.requests.job import Job, JobClient, JobSink
from shoal.scheduler.core.requests.reply_sender import cannot_take
from shoal.scheduler.core.sequences.step_order import StepOrder

# Refusals and cancellations do not wait for earlier responses: their clients need them promptly.
_UNORDERED: Final = (Code.UNAVAILABLE, Code.CANCELLED)


class _Place(Struct, eq=False):
    """One request's place in the order. It stands in for the request's client, and holds replies.

    It is the job's `ResponsePlace` and its `JobClient`. Once it has left its line, it passes
    replies straight on. This is a plain record, which the gate writes.
    """

    gate: "OrderingGate"
    job: Job | None  # None once the place has left its line.
    client: JobClient  # The request's real client.
    level: int  # The request's priority level. Each level has its own line.
    replies: list[Reply] = []  # The replies that wait for their turn. Their outputs are held.
    size_bytes: int = 0  # What those replies cost in stream credit.

    def deliver(self, job: Job, reply: Reply) -> None:
        if self.job is None:
            self.client.deliver(job, reply)
        else:
            self.gate.hold(self, reply)

    def leave(self) -> None:
        self.gate.dismiss(self)


class OrderingGate:
    """Keeps a line of requests for each priority level, and lets only the first one's replies out.

    A request takes its place when it arrives. A request of a sequence takes it only when it begins
    to run, because one that waits for a slot must not hold up the sequence whose end would free it.
    """

    def __init__(
        self,
        inner: JobSink,
        context: GateContext,
        limits: Limits,
        ledger: Ledger,
        step_order: StepOrder,
    ) -> None:
        self._inner = inner
        self._context = context
        self._limits = limits
        self._ledger = ledger
        self._step_order = step_order
        self._lines: dict[int, OrderedDict[_Place, None]] = {}  # By level.
        self._finished = 0  # How many requests have their last reply, and only wait for their turn.
        self._held_bytes = 0

    def submit(self, job: Job, alone: bool = False) -> None:
        context = self._context
        # A model's call and a later piece belong to requests that were accepted already.
        held = None if job.called or job.admitted else self._held_over_limit()
        if held is not None:
            reason = f"{held} are waiting for an earlier one (preserve_ordering)"
            self._ledger.discard(job.infer.inputs)
            failure = cannot_take(context.label, reason)
            context.sender.fail(job, failure, Refusal.ORDERING)
            self._step_order.abort_sequence_of(job, context.model, context.sender.version, failure)
            return
        if context.spec.sequences is None:
            self.enter(job)
        self._inner.submit(job, alone)

    def enter(self, job: Job) -> None:
        """Give a job the last place in the line of its priority."""
        # A model's call takes no place: the request that waits for it may be ahead in this line.
        if job.called or job.cancelled or job.place is not None:
            return
        assert self._context.spec.batching is not None
        level = self._context.spec.batching.level_of(job.priority)
        job.client = job.place = place = _Place(self, job, job.client, level)
        self._lines.setdefault(level, OrderedDict())[place] = None

    def hold(self, place: _Place, reply: Reply) -> None:
        """Take a reply, and pass on whatever is now in turn."""
        self._ledger.hold(reply.outputs)
        place.replies.append(reply)
        place.size_bytes += (size_bytes := cost_bytes(reply))
        self._held_bytes += size_bytes
        self._finished += reply.final
        self._move_up(place.level)
        if reply.final:
            leaves_early = reply.failure is not None and reply.failure.code in _UNORDERED
            # The exception is a stream that has earlier responses, which would leave out of turn.
            leaves_early &= len(place.replies) == 1
        else:
            # With a full window the model waits for credit, and might never get to the earlier
            # requests.
            leaves_early = place.size_bytes >= WINDOW_BYTES
        if leaves_early and place.job is not None:
            self.dismiss(place)

    def dismiss(self, place: _Place) -> None:
        """Take a place out of its line before its turn, and pass on its replies."""
        self._remove(place)
        self._move_up(place.level)

    def _held_over_limit(self) -> str | None:
        """Describe what is held if that has reached a limit. Otherwise return None."""
        limits = self._limits
        if self._finished >= limits.queue_requests:
            return f"{self._finished} responses"
        if self._held_bytes >= limits.queue_bytes:
            return f"{self._held_bytes} bytes of responses"
        return None

    def _move_up(self, level: int) -> None:
        """Pass on the replies at the front of a line, up to the first unfinished request."""
        while line := self._lines.get(level):
            place = next(iter(line))
            if not (place.replies and place.replies[-1].final):
                self._pass_on(place)
                return
            self._remove(place)

    def _remove(self, place: _Place) -> None:
        assert place.job is not None
        del self._lines[place.level][place]
        if not self._lines[place.level]:
            del self._lines[place.level]
        self._pass_on(place)
        place.job.place = None
        place.job = None

    def _pass_on(self, place: _Place) -> None:
        assert place.job is not None
        replies, place.replies = place.replies, []
        self._held_bytes -= place.size_bytes
        place.size_bytes = 0
        for reply in replies:
            self._finished -= reply.final
            place.client.deliver(place.job, reply)
            self._ledger.release(reply.outputs)

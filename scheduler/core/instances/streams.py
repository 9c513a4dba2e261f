"""The requests that one worker answers on their own: streamed, deferred or rescheduled."""

from collections.abc import Iterator
from typing import Final, Protocol

from msgspec import Struct, structs

from shoal.errors import Code
from shoal.ipc.credit import WINDOW_BYTES, cost_bytes
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.batches import BatchDone, StreamedReply
from shoal.ipc.messages.inference import SEQUENCE_START, Cancel, StreamCredit
from shoal.ipc.reports.models import FailureCause
from shoal.scheduler.core.events import Peer
from shoal.scheduler.core.instances.owner import InstanceLog, InstanceOwner
from shoal.scheduler.core.memory.ledger import Ledger
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.queues.dispatcher import Dispatcher
from shoal.scheduler.core.queues.worker import Batch
from shoal.scheduler.core.requests.job import Job
from shoal.scheduler.core.requests.reply_sender import CANCELLED, spent
from shoal.scheduler.core.timers import MILLISECOND_NS, NEVER, SECOND_NS, Timers

MAX_STREAMS: Final = 1024  # With this many open, an instance takes no further batch.


class TrackedStream(Struct):
    job: Job
    leader: Job  # The first job of the batch that it began in.
    started_ns: int
    moved_ns: int  # When it last moved.
    unread_bytes: int = 0
    failed: bool = False


class StreamEvents(Protocol):
    """The `BatchRunner`, as its streams see it."""

    @property
    def peer(self) -> Peer: ...

    def streams_changed(self) -> None:
        """Outside a batch, a stream has ended or a rescheduled request can go on."""

    def stream_overran(self) -> None:
        """The model has not ended a stream that timed out, so it is stuck."""


class StreamTracker:
    _dispatcher: Dispatcher  # Set by `answer_through`, before the worker gets its first batch.

    def __init__(
        self,
        runner: StreamEvents,
        owner: InstanceOwner,
        log: InstanceLog,
        stall_ns: int,
        timers: Timers,
        outbox: Outbox,
        ledger: Ledger,
    ) -> None:
        self.open: dict[int, TrackedStream] = {}  # By ticket, until the worker has ended them.
        self._rescheduled: dict[int, TrackedStream] = {}  # These hold their inputs.
        self._runner = runner
        self._owner = owner
        self._log = log
        self._stall_ns = stall_ns
        self._timers = timers
        self._outbox = outbox
        self._ledger = ledger

    def answer_through(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._sender = dispatcher, dispatcher.sender

    def client_has_room(self, job: Job) -> bool:
        return self.open[job.infer.ticket].unread_bytes < WINDOW_BYTES

    @property
    def full(self) -> bool:
        """Leaving out the rescheduled, which only further batches can end."""
        return len(self.open) - len(self._rescheduled) >= MAX_STREAMS

    def leader(self, ticket: int) -> Job | None:
        """The `leader` with this ticket. Failing that, the oldest stream's: a thread that takes
        requests from a queue of its own is most likely working on that one."""
        leaders = [stream.leader for stream in self.open.values()]
        return next(
            (one for one in leaders if one.infer.ticket == ticket), next(iter(leaders), None)
        )

    def cancel(self, job: Job) -> None:
        if stream := self._rescheduled.get(job.infer.ticket):
            self._end(stream, CANCELLED)
            self._runner.streams_changed()
            return
        self._outbox.send(self._runner.peer, Cancel(job.infer.ticket))
        if stream := self.open.get(job.infer.ticket):
            self._moved(stream)

    def credit(self, job: Job, size_bytes: int) -> None:
        if stream := self.open.get(job.infer.ticket):
            stream.unread_bytes -= size_bytes
            self._moved(stream)
            self._outbox.send(self._runner.peer, StreamCredit(job.infer.ticket, size_bytes))
            if job.infer.ticket in self._rescheduled:
                self._runner.streams_changed()

    def receive(self, message: StreamedReply, running: Batch | None) -> None:
        reply = message.reply
        stream = self.open.get(message.ticket) or self._open_in_batch(message.ticket, running)
        if stream is None or message.ticket in self._rescheduled:
            self._ledger.discard(reply.outputs)
            return
        job, now_ns = stream.job, self._timers.now_ns
        job.begun = True
        stream.failed |= reply.failure is not None
        if reply.final:
            del self.open[message.ticket]
            failed = FailureCause.BACKEND if stream.failed or job.cancelled else None
            self._sender.finish(
                job, reply, stream.started_ns, spent(now_ns - stream.started_ns), failed
            )
            self._runner.streams_changed()
        elif job.answered:
            self._ledger.discard(reply.outputs)
        else:
            stream.unread_bytes += cost_bytes(reply)
            self._moved(stream)
            if not job.timed:
                self._sender.count_first_response(job)
            job.client.deliver(job, reply)

    def batch_done(self, batch: Batch, done: BatchDone) -> None:
        """Take over what the batch leaves unanswered. Call before its inputs are released."""
        for job, reply in zip(batch.jobs, done.replies, strict=True):
            ticket = job.infer.ticket
            if reply is not None or job.answered:
                self.open.pop(ticket, None)
                continue
            stream = self.open.get(ticket) or self._open(job, batch)
            if ticket in done.rescheduled:
                self._reschedule(stream)
            self._moved(stream)

    def resumable(self) -> Iterator[Job]:
        """The rescheduled requests whose readers have room for more."""
        return (one.job for one in self._rescheduled.values() if one.unread_bytes < WINDOW_BYTES)

    def resume(self, jobs: list[Job]) -> None:
        """Those that were rescheduled pass their holds on to this batch."""
        for job in jobs:
            if stream := self._rescheduled.pop(job.infer.ticket, None):
                self._moved(stream)

    def fail_all(self, failure: Failure) -> None:
        for stream in list(self.open.values()):
            self._end(stream, failure)
        self._timers.cancel(self)

    def advance(self, now_ns: int) -> None:
        """Fail a stream that stands still. If the model then does not end it, it is stuck."""
        for ticket, stream in list(self.open.items()):
            if now_ns < (deadline_ns := self._deadline_ns(stream)):
                self._timers.wake_at(self, deadline_ns)
            elif ticket in self._rescheduled:
                reason = f"nothing of it was read for {self._stall_ns / SECOND_NS:g} s"
                self._end(stream, Failure(f"the stream was ended because {reason}", Code.CANCELLED))
                self._runner.streams_changed()
            elif stream.job.answered:
                self._runner.stream_overran()
            else:
                self._time_out(stream)

    def _moved(self, stream: TrackedStream) -> None:
        stream.moved_ns = self._timers.now_ns
        self._timers.wake_at(self, self._deadline_ns(stream))

    def _deadline_ns(self, stream: TrackedStream) -> int:
        job = stream.job
        unread = stream.unread_bytes >= WINDOW_BYTES and not (job.cancelled or job.answered)
        if job.infer.ticket in self._rescheduled:
            return stream.moved_ns + self._stall_ns if unread else NEVER
        limit_ns = self._owner.source.options.execution_timeout_ns
        # A worker that waits for a reader keeps the time itself.
        return stream.moved_ns + limit_ns if limit_ns and not unread else NEVER

    def _time_out(self, stream: TrackedStream) -> None:
        owner = self._owner
        limit_ms = owner.source.options.execution_timeout_ns // MILLISECOND_NS
        limit = f"{limit_ms} ms (shoal.execution_timeout_ms)"
        failure = Failure(f"{owner.label} sent no response for {limit}")
        self._log.error(f"{failure.message}; request {stream.job.label}", [stream.job])
        _cut_short(stream, failure)
        self._dispatcher.time_out(stream.job, failure)
        self._outbox.send(self._runner.peer, Cancel(stream.job.infer.ticket))
        self._moved(stream)

    def _reschedule(self, stream: TrackedStream) -> None:
        job = stream.job
        if job.cancelled:
            self._end(stream, CANCELLED)
            return
        job.begun = True
        self._ledger.hold(job.infer.inputs)
        self._rescheduled[job.infer.ticket] = stream
        if (details := job.infer.details) and details.flags & SEQUENCE_START:
            job.infer.details = structs.replace(details, flags=details.flags & ~SEQUENCE_START)

    def _open_in_batch(self, ticket: int, batch: Batch | None) -> TrackedStream | None:
        for job in batch.jobs if batch else ():
            if batch and job.infer.ticket == ticket and not job.answered:
                return self._open(job, batch)
        return None

    def _open(self, job: Job, batch: Batch) -> TrackedStream:
        stream = TrackedStream(job, batch.jobs[0], batch.started_ns, self._timers.now_ns)
        self.open[job.infer.ticket] = stream
        return stream

    def _end(self, stream: TrackedStream, failure: Failure) -> None:
        job = stream.job
        del self.open[job.infer.ticket]
        _cut_short(stream, failure)
        self._sender.fail(job, failure, FailureCause.BACKEND)
        if self._rescheduled.pop(job.infer.ticket, None):
            self._ledger.release(job.infer.inputs)


def _cut_short(stream: TrackedStream, failure: Failure) -> None:
    if stream.job.span is not None:
        stream.job.span.ran(stream.job, stream.started_ns, 0, failure)

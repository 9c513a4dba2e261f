"""The requests that one worker answers on their own: streamed, deferred or rescheduled."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Final

from msgspec import Struct, structs

from shoal.errors import Code
from shoal.ipc.credit import WINDOW_BYTES, cost_bytes
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.batches import BatchDone, StreamedReply
from shoal.ipc.messages.inference import SEQUENCE_START, Cancel, StreamCredit
from shoal.ipc.reports.models import FailureCause
from shoal.scheduler.core.agenda import MILLISECOND_NS, NEVER, SECOND_NS
from shoal.scheduler.core.answers import CANCELLED, spent
from shoal.scheduler.core.dispatcher import Batch
from shoal.scheduler.core.job import Job
from shoal.scheduler.core.services import Services

if TYPE_CHECKING:
    from shoal.scheduler.core.instance import Instance

MAX_STREAMS: Final = 1024  # With this many open, an instance takes no further batch.


class Stream(Struct):
    job: Job
    leader: Job  # The first job of the batch that it began in.
    started_ns: int
    heard_ns: int  # When it last moved.
    unread_bytes: int = 0
    failed: bool = False


class Streams:
    def __init__(self, instance: "Instance", services: Services) -> None:
        self.instance = instance
        self.open: dict[int, Stream] = {}  # By ticket, until the worker has ended them.
        self._rescheduled: dict[int, Stream] = {}  # These hold their inputs.
        self._stall_ns = services.limits.stall_ns
        self._agenda = services.agenda
        self._ledger = services.ledger
        self._outbox = services.outbox

    @property
    def crowded(self) -> bool:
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
            self.instance.streams_changed()
            return
        self._outbox.send(self.instance.peer, Cancel(job.infer.ticket))
        if stream := self.open.get(job.infer.ticket):
            self._moved(stream)

    def credit(self, job: Job, size_bytes: int) -> None:
        if stream := self.open.get(job.infer.ticket):
            stream.unread_bytes -= size_bytes
            self._moved(stream)
            self._outbox.send(self.instance.peer, StreamCredit(job.infer.ticket, size_bytes))
            if job.infer.ticket in self._rescheduled:
                self.instance.streams_changed()

    def respond(self, message: StreamedReply) -> None:
        reply = message.reply
        stream = self.open.get(message.ticket) or self._open_in_batch(message.ticket)
        if stream is None or message.ticket in self._rescheduled:
            self._ledger.discard(reply.outputs)
            return
        job, now_ns = stream.job, self._agenda.now_ns
        job.begun = True
        stream.failed |= reply.failure is not None
        if reply.final:
            del self.open[message.ticket]
            failed = FailureCause.BACKEND if stream.failed or job.cancelled else None
            answers = self.instance.owner.dispatcher.answers
            answers.finish(job, reply, stream.started_ns, spent(now_ns - stream.started_ns), failed)
            self.instance.streams_changed()
        elif job.answered:
            self._ledger.discard(reply.outputs)
        else:
            stream.unread_bytes += cost_bytes(reply)
            self._moved(stream)
            if not job.timed:
                self.instance.owner.dispatcher.answers.count_first_response(job)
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
        self._agenda.cancel(self)

    def advance(self, now_ns: int) -> None:
        """Fail a stream that stands still. If the model then does not end it, it is stuck."""
        for ticket, stream in list(self.open.items()):
            if now_ns < (deadline_ns := self._deadline_ns(stream)):
                self._agenda.wake_at(self, deadline_ns)
            elif ticket in self._rescheduled:
                reason = f"nothing of it was read for {self._stall_ns / SECOND_NS:g} s"
                self._end(stream, Failure(f"the stream was ended because {reason}", Code.CANCELLED))
                self.instance.streams_changed()
            elif stream.job.answered:
                self.instance.stream_overran()
            else:
                self._time_out(stream)

    def _moved(self, stream: Stream) -> None:
        stream.heard_ns = self._agenda.now_ns
        self._agenda.wake_at(self, self._deadline_ns(stream))

    def _deadline_ns(self, stream: Stream) -> int:
        job = stream.job
        unread = stream.unread_bytes >= WINDOW_BYTES and not (job.cancelled or job.answered)
        if job.infer.ticket in self._rescheduled:
            return stream.heard_ns + self._stall_ns if unread else NEVER
        limit_ns = self.instance.owner.source.options.execution_timeout_ns
        # A worker that waits for a reader keeps the time itself.
        return stream.heard_ns + limit_ns if limit_ns and not unread else NEVER

    def _time_out(self, stream: Stream) -> None:
        owner = self.instance.owner
        limit_ms = owner.source.options.execution_timeout_ns // MILLISECOND_NS
        limit = f"{limit_ms} ms (shoal.execution_timeout_ms)"
        failure = Failure(f"{owner.label} sent no response for {limit}")
        subject = self.instance.subject([stream.job])
        self._outbox.error(f"{failure.message}; request {stream.job.label}", subject)
        _cut_short(stream, failure)
        owner.dispatcher.time_out(stream.job, failure)
        self._outbox.send(self.instance.peer, Cancel(stream.job.infer.ticket))
        self._moved(stream)

    def _reschedule(self, stream: Stream) -> None:
        job = stream.job
        if job.cancelled:
            self._end(stream, CANCELLED)
            return
        job.begun = True
        self._ledger.hold(job.infer.inputs)
        self._rescheduled[job.infer.ticket] = stream
        if (details := job.infer.details) and details.flags & SEQUENCE_START:
            job.infer.details = structs.replace(details, flags=details.flags & ~SEQUENCE_START)

    def _open_in_batch(self, ticket: int) -> Stream | None:
        batch = self.instance.batch
        for job in batch.jobs if batch else ():
            if batch and job.infer.ticket == ticket and not job.answered:
                return self._open(job, batch)
        return None

    def _open(self, job: Job, batch: Batch) -> Stream:
        stream = Stream(job, batch.jobs[0], batch.started_ns, self._agenda.now_ns)
        self.open[job.infer.ticket] = stream
        return stream

    def _end(self, stream: Stream, failure: Failure) -> None:
        job = stream.job
        del self.open[job.infer.ticket]
        _cut_short(stream, failure)
        self.instance.owner.dispatcher.answers.fail(job, failure, FailureCause.BACKEND)
        if self._rescheduled.pop(job.infer.ticket, None):
            self._ledger.release(job.infer.inputs)


def _cut_short(stream: Stream, failure: Failure) -> None:
    if stream.job.span is not None:
        stream.job.span.ran(stream.job, stream.started_ns, 0, failure)

"""Keeps track of the requests that one worker answers outside the result of their batch.

Such a request is a *stream*. A decoupled model sends it any number of responses. A model whose
batches overlap answers it after reporting the batch done. And a model may *reschedule* it, which
asks for the request to be given to it again in a later batch.

A stream may have `WINDOW_BYTES` of responses that its client has not read. Beyond that the model
waits for *credit*, which the client gives as it reads.
"""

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
from shoal.scheduler.core.requests.reply_sender import CANCELLED, as_batch_times
from shoal.scheduler.core.timers import MILLISECOND_NS, NEVER, SECOND_NS, Timers

MAX_STREAMS: Final = 1024  # With this many open, an instance takes no further batch.


class TrackedStream(Struct):
    """One open stream. This is a plain record, which only the `StreamTracker` writes."""

    job: Job
    first_in_batch: Job  # The first job of the batch that the stream began in.
    started_ns: int  # When that batch started.
    progress_ns: int  # When the stream last made progress, as by a response or by credit.
    unread_bytes: int = 0  # The responses for which the client has not yet given credit.
    failed: bool = False  # Whether any response was an error.


class StreamEvents(Protocol):
    """The `BatchRunner`, as its streams see it."""

    @property
    def peer(self) -> Peer: ...

    def streams_changed(self) -> None:
        """Outside a batch, a stream has ended or a rescheduled request can go on."""

    def stream_overran(self) -> None:
        """The model has not ended a stream that timed out, so it is stuck."""


class StreamTracker:
    """Passes on the responses of one worker's streams, and times out those that are stuck."""

    _dispatcher: Dispatcher  # Set by `answer_through`, before the worker gets its first batch.

    def __init__(
        self,
        runner: StreamEvents,
        owner: InstanceOwner,
        log: InstanceLog,
        unread_limit_ns: int,
        timers: Timers,
        outbox: Outbox,
        ledger: Ledger,
    ) -> None:
        self.open: dict[int, TrackedStream] = {}  # By ticket, until the worker has ended them.
        # The open streams that wait to run again. The tracker holds their inputs meanwhile.
        self._rescheduled: dict[int, TrackedStream] = {}
        self._runner = runner
        self._owner = owner
        self._log = log
        self._unread_limit_ns = unread_limit_ns  # How long a client may leave a stream unread.
        self._timers = timers
        self._outbox = outbox
        self._ledger = ledger

    def answer_through(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._sender = dispatcher, dispatcher.sender

    def client_has_room(self, job: Job) -> bool:
        return self.open[job.infer.ticket].unread_bytes < WINDOW_BYTES

    @property
    def full(self) -> bool:
        """Whether there are too many streams, besides those that need further batches to end."""
        return len(self.open) - len(self._rescheduled) >= MAX_STREAMS

    def first_job_of_batch(self, ticket: int) -> Job | None:
        """Of the first jobs of the batches with open streams, return the one with this ticket.

        Failing that, return the oldest. A model's thread that takes requests from a queue of its
        own is most likely working on that batch.
        """
        jobs = [stream.first_in_batch for stream in self.open.values()]
        oldest = jobs[0] if jobs else None
        return next((job for job in jobs if job.infer.ticket == ticket), oldest)

    def cancel(self, job: Job) -> None:
        if stream := self._rescheduled.get(job.infer.ticket):
            self._end(stream, CANCELLED)
            self._runner.streams_changed()
            return
        self._outbox.send(self._runner.peer, Cancel(job.infer.ticket))
        if stream := self.open.get(job.infer.ticket):
            self._note_progress(stream)

    def credit(self, job: Job, size_bytes: int) -> None:
        if stream := self.open.get(job.infer.ticket):
            stream.unread_bytes -= size_bytes
            self._note_progress(stream)
            self._outbox.send(self._runner.peer, StreamCredit(job.infer.ticket, size_bytes))
            if job.infer.ticket in self._rescheduled:
                self._runner.streams_changed()

    def receive(self, message: StreamedReply, running: Batch | None) -> None:
        """Pass on one response. It may arrive while its request is still in the `running` batch."""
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
                job, reply, stream.started_ns, as_batch_times(now_ns - stream.started_ns), failed
            )
            self._runner.streams_changed()
        elif job.answered:
            self._ledger.discard(reply.outputs)
        else:
            stream.unread_bytes += cost_bytes(reply)
            self._note_progress(stream)
            if not job.first_response_timed:
                self._sender.count_first_response(job)
            job.client.deliver(job, reply)

    def batch_done(self, batch: Batch, done: BatchDone) -> None:
        """Open a stream for each job that the batch left unanswered.

        Call this before the batch's inputs are released, since a rescheduled job needs them again.
        """
        for job, reply in zip(batch.jobs, done.replies, strict=True):
            ticket = job.infer.ticket
            if reply is not None or job.answered:
                self.open.pop(ticket, None)
                continue
            stream = self.open.get(ticket) or self._open(job, batch)
            if ticket in done.rescheduled:
                self._reschedule(stream)
            self._note_progress(stream)

    def resumable(self) -> Iterator[Job]:
        """The rescheduled jobs whose clients have room for more responses."""
        return (one.job for one in self._rescheduled.values() if one.unread_bytes < WINDOW_BYTES)

    def resume(self, jobs: list[Job]) -> None:
        """These jobs start a batch, which takes over the holds of any that were rescheduled."""
        for job in jobs:
            if stream := self._rescheduled.pop(job.infer.ticket, None):
                self._note_progress(stream)

    def fail_all(self, failure: Failure) -> None:
        for stream in list(self.open.values()):
            self._end(stream, failure)
        self._timers.cancel(self)

    def advance(self, now_ns: int) -> None:
        """Fail each stream that is overdue. If the model then does not end it, it is stuck."""
        for ticket, stream in list(self.open.items()):
            if now_ns < (deadline_ns := self._deadline_ns(stream)):
                self._timers.wake_at(self, deadline_ns)
            elif ticket in self._rescheduled:
                reason = f"nothing of it was read for {self._unread_limit_ns / SECOND_NS:g} s"
                self._end(stream, Failure(f"the stream was ended because {reason}", Code.CANCELLED))
                self._runner.streams_changed()
            elif stream.job.answered:
                self._runner.stream_overran()
            else:
                self._time_out(stream)

    def _note_progress(self, stream: TrackedStream) -> None:
        stream.progress_ns = self._timers.now_ns
        self._timers.wake_at(self, self._deadline_ns(stream))

    def _deadline_ns(self, stream: TrackedStream) -> int:
        """When the stream times out, if it makes no further progress."""
        job = stream.job
        waits_for_credit = stream.unread_bytes >= WINDOW_BYTES and not (
            job.cancelled or job.answered
        )
        if job.infer.ticket in self._rescheduled:
            return stream.progress_ns + self._unread_limit_ns if waits_for_credit else NEVER
        limit_ns = self._owner.source.options.execution_timeout_ns
        # A model that waits for credit is not stuck, and the worker itself limits that wait.
        return stream.progress_ns + limit_ns if limit_ns and not waits_for_credit else NEVER

    def _time_out(self, stream: TrackedStream) -> None:
        owner = self._owner
        limit_ms = owner.source.options.execution_timeout_ns // MILLISECOND_NS
        limit = f"{limit_ms} ms (shoal.execution_timeout_ms)"
        failure = Failure(f"{owner.label} sent no response for {limit}")
        self._log.error(f"{failure.message}; request {stream.job.label}", [stream.job])
        _trace_failure(stream, failure)
        self._dispatcher.time_out(stream.job, failure)
        self._outbox.send(self._runner.peer, Cancel(stream.job.infer.ticket))
        self._note_progress(stream)

    def _reschedule(self, stream: TrackedStream) -> None:
        job = stream.job
        if job.cancelled:
            self._end(stream, CANCELLED)
            return
        job.begun = True
        self._ledger.hold(job.infer.inputs)
        self._rescheduled[job.infer.ticket] = stream
        details = job.infer.details
        if details and details.flags & SEQUENCE_START:  # Only its first run starts the sequence.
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
        _trace_failure(stream, failure)
        self._sender.fail(job, failure, FailureCause.BACKEND)
        if self._rescheduled.pop(job.infer.ticket, None):
            self._ledger.release(job.infer.inputs)


def _trace_failure(stream: TrackedStream, failure: Failure) -> None:
    if stream.job.span is not None:
        stream.job.span.record_attempt(stream.job, stream.started_ns, 0, failure)

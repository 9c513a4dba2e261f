"""The requests that one worker answers on their own: streamed, deferred or rescheduled."""

from typing import TYPE_CHECKING, Final

from msgspec import Struct, structs

from shoal.ipc.credit import WINDOW_BYTES, cost_bytes
from shoal.ipc.messages import SEQUENCE_START, Cancel, Credit, Done, Failure, Respond
from shoal.ipc.reports import Cause
from shoal.scheduler.core.agenda import MILLISECOND_NS, NEVER
from shoal.scheduler.core.answers import CANCELLED, spent
from shoal.scheduler.core.dispatcher import Batch
from shoal.scheduler.core.job import Job
from shoal.scheduler.core.services import Services

if TYPE_CHECKING:
    from shoal.scheduler.core.instance import Instance

MAX_STREAMS: Final = 1024  # With this many open, an instance takes no further batch.


class Stream(Struct):
    job: Job
    started_ns: int
    heard_ns: int  # When it last moved.
    unread_bytes: int = 0
    failed: bool = False


class Streams:
    def __init__(self, instance: "Instance", services: Services) -> None:
        self.instance = instance
        self.open: dict[int, Stream] = {}  # By ticket, until the worker has ended them.
        self.ran_rescheduled = False  # Whether the last batch was of rescheduled requests.
        self._rescheduled: dict[int, Stream] = {}  # These hold their inputs.
        self._taken = False
        self._agenda = services.agenda
        self._ledger = services.ledger
        self._outbox = services.outbox

    def cancel(self, job: Job) -> None:
        if stream := self._rescheduled.get(job.infer.ticket):
            self._end(stream, CANCELLED)
            self.instance.streams_changed()
        else:
            self._outbox.send(self.instance.peer, Cancel(job.infer.ticket))

    def credit(self, job: Job, size_bytes: int) -> None:
        if stream := self.open.get(job.infer.ticket):
            stream.unread_bytes -= size_bytes
            stream.heard_ns = self._agenda.now_ns
            self._outbox.send(self.instance.peer, Credit(job.infer.ticket, size_bytes))
            if job.infer.ticket in self._rescheduled:
                self.instance.streams_changed()

    def respond(self, message: Respond) -> None:
        reply = message.reply
        stream = self.open.get(message.ticket) or self._open_in_batch(message.ticket)
        if stream is None:
            self._ledger.discard(reply.outputs)
            return
        job, now_ns = stream.job, self._agenda.now_ns
        job.begun = True
        stream.failed |= reply.failure is not None
        if reply.final:
            del self.open[message.ticket]
            failed = Cause.BACKEND if stream.failed or job.cancelled else None
            answers = self.instance.owner.dispatcher.answers
            answers.finish(job, reply, stream.started_ns, spent(now_ns - stream.started_ns), failed)
            self.instance.streams_changed()
        elif job.answered:
            self._ledger.discard(reply.outputs)
        else:
            stream.heard_ns = now_ns
            stream.unread_bytes += cost_bytes(reply)
            job.client.deliver(job, reply)

    def batch_done(self, batch: Batch, done: Done) -> None:
        """Take over what the batch leaves unanswered. Call before its inputs are released."""
        self.ran_rescheduled, self._taken = self._taken, False
        for job, reply in zip(batch.jobs, done.replies, strict=True):
            ticket = job.infer.ticket
            if reply is not None or job.answered:
                self.open.pop(ticket, None)
                continue
            stream = self.open.get(ticket) or self._open(job, batch)
            stream.heard_ns = self._agenda.now_ns
            if ticket in done.rescheduled:
                job.begun = True
                self._ledger.hold(job.infer.inputs)
                self._rescheduled[ticket] = stream
                if (details := job.infer.details) and details.flags & SEQUENCE_START:
                    job.infer.details = structs.replace(
                        details, flags=details.flags & ~SEQUENCE_START
                    )
                if job.cancelled:
                    self._end(stream, CANCELLED)
        if self.open and (limit_ns := self._silence_limit_ns()):
            self._agenda.wake_at(self, self._agenda.now_ns + limit_ns)

    def take_rescheduled(self) -> list[Job]:
        """A batch of those whose readers have room for more."""
        if not self._rescheduled:
            return []
        jobs = []
        room = self.instance.owner.max_rows
        for ticket, stream in list(self._rescheduled.items()):
            if stream.unread_bytes < WINDOW_BYTES and stream.job.infer.rows <= room:
                room -= stream.job.infer.rows
                jobs.append(self._rescheduled.pop(ticket).job)
        self._taken = bool(jobs)
        return jobs

    def fail_all(self, failure: Failure) -> None:
        for stream in list(self.open.values()):
            self._end(stream, failure)
        self._agenda.cancel(self)

    def advance(self, now_ns: int) -> None:
        """Fail a stream that has gone silent. If the model still does not end it, it is stuck."""
        limit_ns = self._silence_limit_ns()
        next_ns = NEVER
        for ticket, stream in list(self.open.items()) if limit_ns else ():
            if stream.unread_bytes >= WINDOW_BYTES or ticket in self._rescheduled:
                stream.heard_ns = now_ns  # It is not the model that is holding it up.
            elif now_ns >= stream.heard_ns + limit_ns:
                if stream.job.answered:
                    self.instance.stream_overran()
                    return
                self._time_out(stream, limit_ns)
            next_ns = min(next_ns, stream.heard_ns + limit_ns)
        self._agenda.wake_at(self, next_ns)

    def _time_out(self, stream: Stream, limit_ns: int) -> None:
        owner = self.instance.owner
        limit = f"{limit_ns // MILLISECOND_NS} ms (shoal.execution_timeout_ms)"
        failure = Failure(f"{owner.label} sent no response for {limit}")
        self._outbox.error(f"{failure.message}; request {stream.job.label}")
        owner.dispatcher.answers.fail(stream.job, failure, Cause.BACKEND)
        self._outbox.send(self.instance.peer, Cancel(stream.job.infer.ticket))
        stream.heard_ns = self._agenda.now_ns

    def _silence_limit_ns(self) -> int:
        return self.instance.owner.source.options.execution_timeout_ns

    def _open_in_batch(self, ticket: int) -> Stream | None:
        batch = self.instance.batch
        for job in batch.jobs if batch else ():
            if batch and job.infer.ticket == ticket and not job.answered:
                return self._open(job, batch)
        return None

    def _open(self, job: Job, batch: Batch) -> Stream:
        stream = self.open[job.infer.ticket] = Stream(job, batch.started_ns, self._agenda.now_ns)
        return stream

    def _end(self, stream: Stream, failure: Failure) -> None:
        job = stream.job
        del self.open[job.infer.ticket]
        self.instance.owner.dispatcher.answers.fail(job, failure, Cause.BACKEND)
        if self._rescheduled.pop(job.infer.ticket, None):
            self._ledger.release(job.infer.inputs)

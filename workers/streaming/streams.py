"""Answers that are sent by themselves: from a decoupled model, or through a response sender."""

import logging
import threading
from typing import Final

from shoal.config.model import InstanceSpec
from shoal.errors import Code, ShoalError
from shoal.ipc.credit import WINDOW_BYTES, cost_bytes
from shoal.ipc.messages.batches import StreamedReply
from shoal.ipc.messages.inference import Cancel, Infer, Reply, StreamCredit
from shoal.workers.backends.interface import Response
from shoal.workers.link import Link
from shoal.workers.outputs.writer import Writer
from shoal.workers.process.failures import as_failure
from shoal.workers.process.fatal_errors import poisoning
from shoal.workers.staging import Staging
from shoal.workers.streaming.dropped_stream import FIRST_NOT_READY_TICKET, DroppedStream
from shoal.workers.streaming.local_stream import abandoned

logger = logging.getLogger(__name__)

# A thread that other streams need runs further ahead of a reader, and then waits only briefly.
SHARED_WINDOW_BYTES: Final = 8 * WINDOW_BYTES
SHARED_WAIT_S: Final = 1.0


class _Habits(threading.local):
    """What one of the model's threads has been seen to do."""

    last_ticket = 0
    interleaves = False  # Whether it has ever turned from a stream that was still open to another.


class Streams:
    """The open streams of one worker. All of their state is under the link's lock."""

    def __init__(self, link: Link, stall_limit_s: float) -> None:
        self.link = link
        self.stall_limit_s = stall_limit_s
        self.open: dict[int, OpenStream] = {}
        self.cancelled: set[int] = set()  # Tickets of the present batch, and perhaps stale ones.
        self.batch: list[Infer] = []
        self.writer: Writer | None = None
        self.staging: Staging | None = None  # Set once batches come from the scheduler.
        self.instance: InstanceSpec | None = None
        self._habits = _Habits()
        link.on(Cancel, self._cancel)
        link.on(StreamCredit, self._credit)

    def stream(self, ticket: int) -> "OpenStream | DroppedStream":
        self.link.listen()
        with self.link.lock:
            if ticket not in self.open:
                infer = next((one for one in self.batch if one.ticket == ticket), None)
                if infer is None:
                    if ticket <= FIRST_NOT_READY_TICKET:
                        return DroppedStream()
                    raise ShoalError("the request has already been answered", Code.INTERNAL)
                self.open[ticket] = OpenStream(infer, self)
            return self.open[ticket]

    def is_cancelled(self, ticket: int) -> bool:
        self.link.listen()
        return ticket in self.cancelled

    def sending_to(self, ticket: int) -> bool:
        """Return whether the calling thread is known to serve several streams at a time."""
        habits = self._habits
        if ticket != habits.last_ticket:
            habits.interleaves |= habits.last_ticket in self.open
            habits.last_ticket = ticket
        return habits.interleaves

    def report_poisoning(self, errors: list[str]) -> bool:
        """If these have cost the worker its CUDA context, say so. Call it without the lock."""
        assert self.instance is not None
        if poisoned := poisoning(errors, self.instance):
            self.link.send(poisoned)
        return poisoned is not None

    def _cancel(self, cancel: Cancel) -> None:
        if stream := self.open.get(cancel.id):
            stream.cancel()
        else:
            self.cancelled.add(cancel.id)

    def _credit(self, credit: StreamCredit) -> None:
        if stream := self.open.get(credit.id):
            stream.credit(credit.size_bytes)


class OpenStream:
    def __init__(self, infer: Infer, streams: Streams) -> None:
        assert streams.writer is not None
        self.cancelled = infer.ticket in streams.cancelled
        self._infer = infer
        self._streams = streams
        self._writer = streams.writer
        self._room = threading.Condition(streams.link.lock)
        self._unread_bytes = 0
        self._ended = False

    def send(
        self, result: Response | ShoalError | None, final: bool, may_wait: bool = True
    ) -> None:
        if isinstance(result, ShoalError) and self._is_poisoned(result):
            return
        with self._room:
            if result is not None:
                self._wait_for_room(self._streams.sending_to(self._infer.ticket) or not may_wait)
            if self._ended or (not final and (self.cancelled or result is None)):
                return
            if result is None or self.cancelled:
                result = Response({})
            reply = self._writer.reply(self._infer, result)
            reply.final = final
            if isinstance(result, Response) and reply.failure is not None:
                reply.final = self.cancelled = True  # A stream with a hole in it must not go on.
            self._put(reply)

    def abandon(self) -> None:
        if not self._ended:
            self._streams.link.post(self._fail_abandoned)

    def fail(self, error: ShoalError) -> None:
        with self._room:
            if not self._ended:
                self.cancelled = True
                self._put(self._writer.reply(self._infer, error))

    def end(self) -> None:
        """Its request has been answered in another way, or will come again."""
        self._ended = True
        del self._streams.open[self._infer.ticket]
        self._room.notify_all()

    def cancel(self) -> None:
        self.cancelled = True
        self._room.notify_all()

    def credit(self, size_bytes: int) -> None:
        self._unread_bytes = max(self._unread_bytes - size_bytes, 0)
        self._room.notify_all()

    def _fail_abandoned(self) -> None:
        """The model's thread may have died of a CUDA error."""
        error = abandoned()
        if not (self._ended or self._is_poisoned(error)):
            self.fail(error)

    def _is_poisoned(self, error: ShoalError) -> bool:
        """If so, the scheduler fails the stream. It hears first, and sends no more work here."""
        return self._streams.report_poisoning([as_failure(error).message])

    def _put(self, reply: Reply) -> None:
        self._unread_bytes += cost_bytes(reply)
        self._streams.link.send(StreamedReply(self._infer.ticket, reply))
        if reply.final:
            self.end()

    def _wait_for_room(self, shared_thread: bool) -> None:
        waited_s = 0.0
        while self._unread_bytes >= WINDOW_BYTES and not (self.cancelled or self._ended):
            others_wait = shared_thread and len(self._streams.open) > 1
            if others_wait and self._unread_bytes < SHARED_WINDOW_BYTES:
                return
            if waited_s >= (SHARED_WAIT_S if others_wait else self._streams.stall_limit_s):
                if self._streams.link.outwait_stall():  # Then the reader is not to blame.
                    waited_s = 0
                    continue
                message = f"the stream was ended because nothing of it was read for {waited_s:g} s"
                logger.warning("%s", message)
                self.fail(ShoalError(message, Code.CANCELLED))
            else:
                waited_s = 0 if self._room.wait(SHARED_WAIT_S) else waited_s + SHARED_WAIT_S

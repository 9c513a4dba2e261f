"""Responses that are sent one by one: a decoupled model's, or those given to a response sender.

Each stream has flow control (see `shoal.ipc.credit`). Once `WINDOW_BYTES` of it are unread, a send
waits for the client, and a client that reads nothing for too long loses its stream.
"""

import logging
import threading
from typing import Final

from shoal.config.model import InstanceSpec
from shoal.errors import Code, ShoalError
from shoal.ipc.credit import WINDOW_BYTES, cost_bytes
from shoal.ipc.messages.batches import StreamedReply
from shoal.ipc.messages.inference import Cancel, Infer, Reply, StreamCredit
from shoal.workers.backends.interface import Response
from shoal.workers.host.local_streams import FIRST_NOT_READY_TICKET, DroppedStream, abandoned_error
from shoal.workers.link import WorkerLink
from shoal.workers.outputs.writer import ReplyWriter
from shoal.workers.process.failures import as_failure
from shoal.workers.process.fatal_errors import diagnose_fatal_error

logger = logging.getLogger(__name__)

# A thread that serves several streams must not let one slow client hold up the others. So it may
# run further ahead of a client, and then waits only briefly before it ends that client's stream.
SHARED_WINDOW_BYTES: Final = 8 * WINDOW_BYTES
SHARED_WAIT_S: Final = 1.0


class _SendHistory(threading.local):
    """Which streams the current thread has sent to."""

    last_ticket = 0
    # Whether the thread has ever switched away from a stream that was still open.
    interleaves = False


class ResponseStreams:
    """A worker's open streams, and the running batch, whose requests may open more.

    The link's lock guards all of this state. For speed, the executor sets `batch` and clears
    `cancelled` directly.
    """

    def __init__(self, link: WorkerLink, unread_limit_s: float) -> None:
        self.open: dict[int, OpenStream] = {}  # By ticket.
        # The cancelled tickets that have no open stream. Some may be of a batch that has ended.
        self.cancelled: set[int] = set()
        self.batch: list[Infer] = []
        self._link = link
        self._unread_limit_s = unread_limit_s
        self._writer: ReplyWriter | None = None
        self._instance: InstanceSpec | None = None
        self._history = _SendHistory()
        link.on(Cancel, self._cancel)
        link.on(StreamCredit, self._credit)

    def start_serving(self, writer: ReplyWriter, instance: InstanceSpec) -> None:
        """Call once the model has loaded, before its first batch."""
        self._writer, self._instance = writer, instance

    def stream(self, ticket: int) -> "OpenStream | DroppedStream":
        """Return the request's stream, opening it if the request is in the running batch."""
        self._link.listen()
        with self._link.lock:
            if ticket not in self.open:
                infer = next((one for one in self.batch if one.ticket == ticket), None)
                if infer is None:
                    if ticket <= FIRST_NOT_READY_TICKET:
                        return DroppedStream()
                    raise ShoalError("the request has already been answered", Code.INTERNAL)
                assert self._writer is not None
                self.open[ticket] = OpenStream(
                    infer, self, self._link, self._writer, self._unread_limit_s
                )
            return self.open[ticket]

    def is_cancelled(self, ticket: int) -> bool:
        self._link.listen()
        return ticket in self.cancelled

    def note_send(self, ticket: int) -> bool:
        """Record a send, and return whether this thread has served several streams at once."""
        history = self._history
        if ticket != history.last_ticket:
            history.interleaves |= history.last_ticket in self.open
            history.last_ticket = ticket
        return history.interleaves

    def report_fatal_error(self, errors: list[str]) -> bool:
        """Return whether these errors have left the worker unusable, and if so tell the scheduler.

        Call this without the link's lock.
        """
        assert self._instance is not None
        if message := diagnose_fatal_error(errors, self._instance):
            self._link.send(message)
        return message is not None

    def remove(self, ticket: int) -> None:
        del self.open[ticket]

    def _cancel(self, cancel: Cancel) -> None:
        if stream := self.open.get(cancel.id):
            stream.cancel()
        else:
            self.cancelled.add(cancel.id)

    def _credit(self, credit: StreamCredit) -> None:
        if stream := self.open.get(credit.id):
            stream.credit(credit.size_bytes)


class OpenStream:
    """Implements `shoal.workers.backends.Stream` for a request that came from the scheduler."""

    def __init__(
        self,
        infer: Infer,
        streams: ResponseStreams,
        link: WorkerLink,
        writer: ReplyWriter,
        unread_limit_s: float,
    ) -> None:
        self.cancelled = infer.ticket in streams.cancelled
        self._infer = infer
        self._streams = streams
        self._link = link
        self._writer = writer
        self._unread_limit_s = unread_limit_s
        self._room = threading.Condition(link.lock)  # Notified when a waiting send may go on.
        self._unread_bytes = 0
        self._ended = False

    def send(
        self, result: Response | ShoalError | None, final: bool, may_wait: bool = True
    ) -> None:
        if isinstance(result, ShoalError) and self._report_if_fatal(result):
            return
        with self._room:
            if result is not None:
                self._wait_for_room(self._streams.note_send(self._infer.ticket) or not may_wait)
            if self._ended or (not final and (self.cancelled or result is None)):
                return
            if result is None or self.cancelled:
                result = Response({})
            reply = self._writer.reply(self._infer, result)
            reply.final = final
            if isinstance(result, Response) and reply.failure is not None:
                # This response could not be written, and a stream must not go on after a gap.
                reply.final = self.cancelled = True
            self._put(reply)

    def abandon(self) -> None:
        if not self._ended:
            self._link.run_on_main_thread(self._fail_abandoned)

    def fail(self, error: ShoalError) -> None:
        with self._room:
            if not self._ended:
                self.cancelled = True
                self._put(self._writer.reply(self._infer, error))

    def end(self) -> None:
        """Close the stream, sending nothing. Its request has been answered or rescheduled."""
        self._ended = True
        self._streams.remove(self._infer.ticket)
        self._room.notify_all()

    def cancel(self) -> None:
        self.cancelled = True
        self._room.notify_all()

    def credit(self, size_bytes: int) -> None:
        self._unread_bytes = max(self._unread_bytes - size_bytes, 0)
        self._room.notify_all()

    def _fail_abandoned(self) -> None:
        """The model's thread may have died of a CUDA error, so check for that first."""
        error = abandoned_error()
        if not (self._ended or self._report_if_fatal(error)):
            self.fail(error)

    def _report_if_fatal(self, error: ShoalError) -> bool:
        """If the error has left the worker unusable, tell the scheduler and return True.

        The scheduler then fails the stream itself. It thus learns of the error before the client
        does, and sends no retry to this worker.
        """
        return self._streams.report_fatal_error([as_failure(error).message])

    def _put(self, reply: Reply) -> None:
        self._unread_bytes += cost_bytes(reply)
        self._link.send(StreamedReply(self._infer.ticket, reply))
        if reply.final:
            self.end()

    def _wait_for_room(self, shared_thread: bool) -> None:
        waited_s = 0.0
        while self._unread_bytes >= WINDOW_BYTES and not (self.cancelled or self._ended):
            others_wait = shared_thread and len(self._streams.open) > 1
            if others_wait and self._unread_bytes < SHARED_WINDOW_BYTES:
                return
            if waited_s >= (SHARED_WAIT_S if others_wait else self._unread_limit_s):
                # If the scheduler had stalled, the client may have been reading all along.
                if self._link.wait_for_scheduler():
                    waited_s = 0
                    continue
                message = f"the stream was ended because nothing of it was read for {waited_s:g} s"
                logger.warning("%s", message)
                self.fail(ShoalError(message, Code.CANCELLED))
            else:
                waited_s = 0 if self._room.wait(SHARED_WAIT_S) else waited_s + SHARED_WAIT_S

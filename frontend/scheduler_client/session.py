"""One connection to the scheduler, with the shared memory arena that lasts as long as it does."""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Final, Protocol

from msgspec import structs

from shoal.errors import Code
from shoal.frontend.scheduler_client.catalog import FrontendCatalog
from shoal.frontend.scheduler_client.comparison import differences
from shoal.frontend.scheduler_client.segment_calls import STALLED, FrontendMemory
from shoal.ipc.channel import Channel, ChannelClosedError
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.catalog import CatalogSeen, CatalogUpdate, Heartbeat
from shoal.ipc.messages.commands import Answer, Ask, CheckReady, Command, ReplyT
from shoal.ipc.messages.frame import Frame, Message
from shoal.ipc.messages.inference import (
    SMALL_REQUEST_BYTES,
    Cancel,
    CompareOutputs,
    Infer,
    JobTimed,
    OutputsCompared,
    Refused,
    Reply,
    TraceGranted,
)
from shoal.ipc.messages.memory import ForgetSegment, TrimArena
from shoal.ipc.reports.models import Refusal
from shoal.ipc.shm.arena import Arena, Block, MemoryFullError
from shoal.ipc.shm.blocks import MAX_SHARED_SEGMENT_BYTES
from shoal.ipc.shm.pieces import blocks_of
from shoal.ipc.shm.segment_check import allocation_error
from shoal.log.logs import change_logging

logger = logging.getLogger(__name__)

# The failure of every request that is in flight when the scheduler is lost.
LOST: Final = Failure("the scheduler is not running", Code.UNAVAILABLE)
# The acknowledgement that a reply's outputs have been read is sent with the next message. If there
# is none, it is sent alone after this long.
_ACKNOWLEDGE_DELAY_S: Final = 0.01
# In a busy turn of the event loop, requests are sent this many at a time, so that a worker can
# start on them while more are read.
_FRAME_REQUESTS: Final = 16
# Requests that came in one read follow each other twice as fast, so the worker waits no longer.
_BURST_FRAME_REQUESTS: Final = 32
# Requests with large parameters are refused while this much is waiting to be sent. It is far below
# the backlog that would close the channel and fail every request of this frontend.
MAX_BACKLOG_BYTES: Final = 64 << 20
# The scheduler sends a heartbeat each second, and counts as stalled after 3.5 s of silence. The
# silence is counted in ticks, so that a frontend which was itself frozen does not blame the
# scheduler.
_TICK_S: Final = 0.5
_MAX_SILENT_TICKS: Final = 7


class ReplyReceiver(Protocol):
    """Gets the replies to one request."""

    def on_reply(self, reply: Reply) -> None:
        """Handle a reply. Its outputs can be read only until this returns, unless it is held."""


class TraceObserver(Protocol):
    """What a session tells the tracer, when tracing is on."""

    def on_trace_message(self, message: JobTimed | TraceGranted) -> None: ...

    def on_cancel(self, request: int) -> None:
        """A request, traced or not, was cancelled. Its receiver will get no final reply."""


class SchedulerSession:
    """Sends requests and commands to the scheduler, and delivers what comes back.

    Outgoing messages collect in a frame, which is written at the end of the event loop's turn or
    sooner. Once a session has closed it is never used again: `SchedulerLink` makes a new one.
    """

    def __init__(
        self,
        sock: socket.socket,
        channel: Channel,
        on_lost: Callable[[], None],
        allow_regions: bool = False,
    ) -> None:
        self.catalog = FrontendCatalog(
            lambda: self.send(Refused(0, Refusal.LOADING)), allow_regions
        )
        self.memory = FrontendMemory(sock, self._note_stall)
        self.ids = count(1)  # For requests and commands.
        self.open = True
        self.stalled = False  # Whether the scheduler is silent. Requests wait for it meanwhile.
        self.allocation_error: str | None = None  # Why this frontend can make no segment.
        self._catalog_or_close = asyncio.Event()
        self._trace_observer: TraceObserver | None = None
        self._arena = Arena(self.memory)
        self._on_lost = on_lost
        self._loop = asyncio.get_running_loop()
        self._channel = channel
        self._receivers: dict[int, ReplyReceiver] = {}
        self._answers: dict[int, asyncio.Future[Answer]] = {}
        # The ids of the readiness checks among `_answers`. A stall fails these at once, while other
        # commands wait for it to end.
        self._health_checks: set[int] = set()
        self._silent_ticks = 0
        self._frame = Frame([], [])
        self._frame_requests = _FRAME_REQUESTS
        self._flush_scheduled = self._acknowledgement_scheduled = False
        channel.unblock()
        self._loop.add_reader(channel.reading, self._receive)
        self._ticking = self._loop.call_later(_TICK_S, self._tick)

    async def wait_for_catalog(self) -> None:
        """Return when the first catalog has arrived, or the session has closed without one."""
        await self._catalog_or_close.wait()

    def set_trace_observer(self, observer: TraceObserver) -> None:
        self._trace_observer = observer

    def allocate(self, size_bytes: int) -> Block:
        try:
            return self._arena.allocate(size_bytes)
        except ChannelClosedError as error:
            self._loop.call_soon(self.close, str(error))
            raise MemoryFullError(LOST.message) from error

    def free(self, block: Block) -> None:
        """Free a block that was never sent. Only the scheduler can free one that was."""
        self._arena.free(block.id)

    def allocate_unreserved(self, size_bytes: int) -> Block:
        """As `allocate`, but a block that needs a large segment to itself may have no pages yet.

        Unless the caller gives it all its pages, it must be freed with `free_unreserved`.
        """
        self.memory.reserves_pages = size_bytes <= MAX_SHARED_SEGMENT_BYTES
        try:
            return self.allocate(size_bytes)
        finally:
            self.memory.reserves_pages = True

    def free_unreserved(self, block: Block) -> None:
        """Free a block, and retire its segment if that may lack pages, so that none reuses it."""
        self.free(block)
        if len(block.view) > MAX_SHARED_SEGMENT_BYTES:
            with suppress(ChannelClosedError):  # The arena is never used again.
                self._arena.trim(urgent=True)

    def hold(self, reply: Reply) -> Reply:
        """Inside `on_reply`: return a copy whose outputs stay readable until it is released.

        The outputs move to the copy, so that they are not acknowledged when `on_reply` returns.
        """
        held = structs.replace(reply)
        reply.outputs = []
        return held

    def release(self, held: Reply) -> None:
        """Acknowledge the outputs of a reply from `hold`. A second call does nothing."""
        outputs, held.outputs = held.outputs, []
        if outputs and self.open:
            self._frame.released += blocks_of(outputs)
            if not self._flush_scheduled:
                self._flush_soon()

    def require_room_for_details(self) -> None:
        """Raise if the pipe is backed up. Parameters go through the pipe, unlike tensors."""
        if self._channel.unsent_bytes > MAX_BACKLOG_BYTES:
            raise MemoryFullError("too many requests with large parameters are arriving at once")

    def submit(self, infer: Infer) -> None:
        """Send a request, now or at the end of this turn. Call `expect` before yielding."""
        waiting = self._frame.messages
        waiting.append(infer)
        # Send at once if no other request is in flight, since more are then unlikely in this turn.
        # Also send a large request at once: the next probably takes longer to read than this does
        # to send.
        if (
            not self._receivers
            or len(waiting) >= self._frame_requests
            or infer.size_bytes > SMALL_REQUEST_BYTES
        ):
            self._flush()
        elif not self._flush_scheduled:
            self._flush_soon()

    def expect_burst(self) -> None:
        """Send larger frames for the rest of this turn, since many requests have come at once."""
        self._frame_requests = _BURST_FRAME_REQUESTS
        if not self._flush_scheduled:
            self._flush_soon()

    def expect(self, request: int, receiver: ReplyReceiver) -> None:
        """Deliver this request's replies to `receiver`, in place of any earlier receiver."""
        self._receivers[request] = receiver

    def cancel(self, request: int) -> None:
        """Cancel a request, unless it has been answered. Its receiver gets no further reply.

        The block with its inputs stays in use until the scheduler says that it is free.
        """
        if self._receivers.pop(request, None) is not None:
            self.send(Cancel(request))
            if self._trace_observer is not None:
                self._trace_observer.on_cancel(request)

    async def ask(self, command: Command[ReplyT]) -> ReplyT:
        """Send a command and return its reply. Raises if it fails, or the scheduler is lost."""
        ask = Ask.of(next(self.ids), command)
        answer: asyncio.Future[Answer] = self._loop.create_future()
        self._answers[ask.id] = answer
        if isinstance(command, CheckReady):
            self._health_checks.add(ask.id)
        self.send(ask)
        try:
            return command.unwrap((await answer).result)
        finally:
            del self._answers[ask.id]
            self._health_checks.discard(ask.id)

    def send(self, message: Message) -> None:
        self._frame.messages.append(message)
        if not self._flush_scheduled:
            self._flush_soon()

    def close(self, reason: str) -> None:
        """End the session, and fail every request and command that is in flight."""
        if not self.open:
            return
        self.open = False
        logger.warning("lost the scheduler: %s", reason)
        self._ticking.cancel()
        self._loop.remove_reader(self._channel.reading)
        self._loop.remove_writer(self._channel.writing)
        self._channel.close()
        self.memory.close()
        self.catalog.regions.close()
        self._on_lost()
        self._catalog_or_close.set()
        while self._receivers:
            request, receiver = self._receivers.popitem()
            receiver.on_reply(Reply(request, [], failure=LOST))
        for request in self._answers:
            self._resolve(Answer(request, LOST))

    def _tick(self) -> None:
        self._ticking = self._loop.call_later(_TICK_S, self._tick)
        self._silent_ticks += 1
        if self._silent_ticks >= _MAX_SILENT_TICKS:
            self._note_stall()

    def _note_stall(self) -> None:
        if not self.stalled:
            self.stalled = True
            self.memory.expect_stall(True)
            logger.error("%s; this frontend is not ready until it does", STALLED)
            for request in self._health_checks:
                self._resolve(Answer(request, Failure(STALLED, Code.UNAVAILABLE)))

    def _answer_heartbeat(self) -> None:
        self._check_allocation()
        self.send(Heartbeat(self.allocation_error))
        if self.stalled:
            self.stalled = False
            self.memory.expect_stall(False)
            logger.info("the scheduler responds again")

    def _check_allocation(self) -> None:
        error = allocation_error()
        if error is not None and error != self.allocation_error:
            logger.error("%s; this frontend is not ready until that has passed", error)
        elif error is None and self.allocation_error is not None:
            logger.info("this frontend can allocate shared memory again")
        self.allocation_error = error

    def _flush_soon(self) -> None:
        self._flush_scheduled = True
        self._loop.call_soon(self._flush_turn)

    def _flush_turn(self) -> None:
        self._flush_scheduled, self._frame_requests = False, _FRAME_REQUESTS
        self._flush()

    def _flush_acknowledgements(self) -> None:
        self._acknowledgement_scheduled = False
        self._flush()

    def _flush(self) -> None:
        frame = self._frame
        if not self.open or not (frame.messages or frame.released):
            return
        try:
            if not self._channel.send(frame):
                self._loop.add_writer(self._channel.writing, self._write_more)
        except ChannelClosedError as error:
            self._loop.call_soon(self.close, str(error))
        self._frame = Frame([], [])

    def _write_more(self) -> None:
        try:
            if self._channel.flush():
                self._loop.remove_writer(self._channel.writing)
        except ChannelClosedError as error:
            self.close(str(error))

    def _receive(self) -> None:
        self._silent_ticks = 0
        try:
            for frame in self._channel.receive() or ():
                for message in frame.messages:
                    if isinstance(message, Reply):
                        self._deliver(message)
                        continue
                    # Free the blocks first, in case this message is a `TrimArena`.
                    while frame.released:
                        self._arena.free(frame.released.pop())
                    self._handle(message)
                for block in frame.released:  # This comes last, because no client waits for it.
                    self._arena.free(block)
        except ChannelClosedError as error:
            self.close(str(error))
        except Exception as error:  # The rest of the frame is lost, so the arena cannot be trusted.
            logger.exception("cannot handle a message")
            self.close(str(error))
        if self._frame.released and not self._acknowledgement_scheduled:
            self._acknowledgement_scheduled = True
            self._loop.call_later(_ACKNOWLEDGE_DELAY_S, self._flush_acknowledgements)

    def _deliver(self, reply: Reply) -> None:
        if receiver := self._receivers.get(reply.id):
            if reply.final:
                del self._receivers[reply.id]
            receiver.on_reply(reply)
        for tensor in reply.outputs:  # Acknowledge the outputs, even those of a cancelled request.
            if tensor.pieces is None:
                self._frame.released.append(tensor.block)
            else:
                self._frame.released += blocks_of([tensor])

    def _handle(self, message: Message) -> None:
        if isinstance(message, CatalogUpdate):
            self.catalog.update(message)
            change_logging(message.logging)
            self._catalog_or_close.set()
            self.send(CatalogSeen(message.epoch))
        elif isinstance(message, Heartbeat):
            self._answer_heartbeat()
        elif isinstance(message, Answer):
            self._resolve(message)
        elif isinstance(message, JobTimed | TraceGranted):
            if self._trace_observer is not None:
                self._trace_observer.on_trace_message(message)
        elif isinstance(message, CompareOutputs):
            self._compare(message)
        elif isinstance(message, TrimArena):
            self._arena.trim(message.urgent)
        elif isinstance(message, ForgetSegment):
            self.memory.forget(message.segment)

    def _compare(self, message: CompareOutputs) -> None:
        if not self.open:
            return
        try:
            found = differences(message.old, message.new, self.memory.read)
        except MemoryFullError:  # A segment cannot be opened just now.
            self._loop.call_later(_TICK_S, self._compare, message)
            return
        self.send(OutputsCompared(message.id, found))
        self._frame.released += blocks_of([*message.old, *message.new])

    def _resolve(self, answer: Answer) -> None:
        future = self._answers.get(answer.id)
        if future is not None and not future.done():
            future.set_result(answer)

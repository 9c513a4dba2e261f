"""One connection to the scheduler, and the arena that lasts exactly as long."""

import asyncio
import logging
import socket
from collections.abc import Callable
from itertools import count
from typing import Final, Protocol

from shoal.errors import Code
from shoal.frontend.scheduler_client.catalog import Catalog
from shoal.frontend.scheduler_client.comparison import differences
from shoal.frontend.scheduler_client.segment_calls import STALLED, FrontendMemory
from shoal.ipc.channel import Channel, ChannelClosedError
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.catalog import CatalogSeen, CatalogUpdate, Heartbeat
from shoal.ipc.messages.commands import Answer, Ask, CheckReady, Command, ReplyT
from shoal.ipc.messages.frame import Frame, Message
from shoal.ipc.messages.inference import (
    SMALL_BYTES,
    Cancel,
    CompareOutputs,
    Infer,
    JobTimed,
    OutputsCompared,
    Refused,
    Reply,
    TensorRef,
    TraceGranted,
)
from shoal.ipc.messages.memory import ForgetSegment, TrimArena
from shoal.ipc.reports.models import Refusal
from shoal.ipc.shm.arena import Arena, Block, MemoryFullError
from shoal.ipc.shm.pieces import blocks_of
from shoal.ipc.shm.segment_check import allocation_error
from shoal.log.logs import change_logging

logger = logging.getLogger(__name__)

LOST: Final = Failure("the scheduler is not running", Code.UNAVAILABLE)
# Acknowledgements ride along with the next request. Without one, they wait this long.
_ACKNOWLEDGE_DELAY_S: Final = 0.01
# A busy turn sends its requests this many at a time, so that a worker starts while more are read.
_FRAME_REQUESTS: Final = 16
# Far below what would close the channel, and so fail every request of this frontend.
MAX_BACKLOG_BYTES: Final = 64 << 20
# The scheduler sends a heartbeat each second, and counts as stalled after 3.5 s of silence. Ticks
# are counted, not seconds, so that a frontend which stood still does not blame the scheduler.
_TICK_S: Final = 0.5
_MAX_SILENT_TICKS: Final = 7


Reader = Callable[[TensorRef], bytes | memoryview]


class Caller(Protocol):
    def on_reply(self, reply: Reply) -> None:
        """The outputs can be read until this returns, and no longer."""


class Session:
    def __init__(
        self,
        sock: socket.socket,
        channel: Channel,
        on_lost: Callable[[], None],
        allow_regions: bool = False,
    ) -> None:
        self.catalog = Catalog(lambda: self.send(Refused(0, Refusal.LOADING)), allow_regions)
        self.informed = asyncio.Event()  # Set by the first catalog.
        self.memory = FrontendMemory(sock, self._note_stall)
        self.ids = count(1)
        self.open = True
        self.stalled = False  # Whether the scheduler is silent. Requests wait for it meanwhile.
        self.allocation_error: str | None = None  # Why this frontend can make no segment.
        self.on_trace: Callable[[JobTimed | TraceGranted], None] = lambda message: None
        self._arena = Arena(self.memory)
        self._on_lost = on_lost
        self._loop = asyncio.get_running_loop()
        self._channel = channel
        self._callers: dict[int, Caller] = {}
        self._answers: dict[int, asyncio.Future[Answer]] = {}
        self._health_checks: set[int] = set()  # Those of the answers that do not outwait a stall.
        self._silent_ticks = 0
        self._frame = Frame([], [])
        self._flush_scheduled = self._acknowledgement_scheduled = False
        channel.unblock()
        self._loop.add_reader(channel.reading, self._receive)
        self._ticking = self._loop.call_later(_TICK_S, self._tick)

    def allocate(self, size_bytes: int) -> Block:
        try:
            return self._arena.allocate(size_bytes)
        except ChannelClosedError as error:
            self._loop.call_soon(self.close, str(error))
            raise MemoryFullError(LOST.message) from error

    def free(self, block: Block) -> None:
        """Only for a block that no request has named."""
        self._arena.free(block.id)

    def require_room_for_details(self) -> None:
        """Unlike tensors they go through the pipe, which clients can fill faster than it drains."""
        if self._channel.unsent_bytes > MAX_BACKLOG_BYTES:
            raise MemoryFullError("too many requests with large parameters are arriving at once")

    def submit(self, infer: Infer) -> None:
        """Call `expect` next. It may have been sent by then, but no reply is read in this turn."""
        waiting = self._frame.messages
        waiting.append(infer)
        # With none under way, nothing suggests that more will come in this turn. After a large one,
        # the next is likely to take longer to read than this does to send.
        if not self._callers or len(waiting) >= _FRAME_REQUESTS or infer.size_bytes > SMALL_BYTES:
            self._flush()
        elif not self._flush_scheduled:
            self._flush_soon()

    def expect(self, request: int, caller: Caller) -> None:
        self._callers[request] = caller

    def cancel(self, request: int) -> None:
        """The request's block stays in use: only the scheduler knows when it is free."""
        if (caller := self._callers.pop(request, None)) is not None:
            self.send(Cancel(request))
            if on_cancel := getattr(caller, "on_cancel", None):  # That of a traced request.
                on_cancel()

    async def ask(self, command: Command[ReplyT]) -> ReplyT:
        """Raises `ShoalError` if the command fails, or the scheduler is lost."""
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
        while self._callers:
            request, caller = self._callers.popitem()
            caller.on_reply(Reply(request, [], failure=LOST))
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
        self._flush_scheduled = False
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
                    while frame.released:  # A `TrimArena` must find them free.
                        self._arena.free(frame.released.pop())
                    self._handle(message)
                for block in frame.released:  # Last: no client waits for this.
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
        if caller := self._callers.get(reply.id):
            if reply.final:
                del self._callers[reply.id]
            caller.on_reply(reply)
        for tensor in reply.outputs:  # Also of a reply that nobody waits for any more.
            if tensor.pieces is None:
                self._frame.released.append(tensor.block)
            else:
                self._frame.released += blocks_of([tensor])

    def _handle(self, message: Message) -> None:
        if isinstance(message, CatalogUpdate):
            self.catalog.update(message)
            change_logging(message.logging)
            self.informed.set()
            self.send(CatalogSeen(message.epoch))
        elif isinstance(message, Heartbeat):
            self._answer_heartbeat()
        elif isinstance(message, Answer):
            self._resolve(message)
        elif isinstance(message, JobTimed | TraceGranted):
            self.on_trace(message)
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

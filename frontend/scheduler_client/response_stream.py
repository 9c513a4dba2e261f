"""Buffers a request's responses between the scheduler and a client that reads at its own pace."""

import asyncio
from collections import deque
from typing import Protocol

from shoal.frontend.buffers import current_reply_account, no_room_error
from shoal.frontend.scheduler_client.segment_calls import TensorReader
from shoal.frontend.scheduler_client.session import LOST, SchedulerSession
from shoal.ipc.channel import ChannelClosedError
from shoal.ipc.credit import UnsentCredit, cost_bytes
from shoal.ipc.messages.inference import Reply, StreamCredit


class ResponseEncoder(Protocol):
    """Encodes one request's responses, in order."""

    def runs_now(self, reply: Reply) -> bool:
        """Return whether this response is cheap enough for `encode`."""

    def encode(self, reply: Reply, read: TensorReader) -> bytes: ...

    async def encode_later(self, reply: Reply, session: SchedulerSession) -> bytes:
        """Encode a response that the session holds, without stalling the event loop."""


class ResponseStream:
    """Encodes each response as it arrives, and keeps it until the client takes it.

    The worker gets credit for a response only when it is taken, so a slow client slows the model
    that produces its stream. See `shoal.ipc.credit`.
    """

    def __init__(
        self,
        request: int,
        session: SchedulerSession,
        encoder: ResponseEncoder,
        single_response: bool,
    ) -> None:
        """With `single_response`, the model is not decoupled, so even an empty reply is kept."""
        self._id = request
        self._session = session
        self._encoder = encoder
        self._single_response = single_response
        # Each response or error, with the credit that taking it gives back.
        self._arrived: deque[tuple[bytes | Exception, int]] = deque()
        # A costly response and those behind it, which the session holds until `_task` has encoded
        # them. The stream's credit limits how many there can be.
        self._backlog: deque[Reply] = deque()
        self._task: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()
        self._credit = UnsentCredit()
        self._ended = False
        self._account = current_reply_account.get()
        self._held_bytes = 0  # How much this stream has charged to the account.

    @property
    def has_more_now(self) -> bool:
        return bool(self._arrived)

    async def take(self) -> bytes | Exception | None:
        """Return the next response or error, or None after the last."""
        while not self._arrived and not self._ended:
            self._changed.clear()
            await self._changed.wait()
        if not self._arrived:
            return None
        result, credit_bytes = self._arrived.popleft()
        if type(result) is bytes:
            self._refund(len(result))
        self._give_credit(credit_bytes)
        return result

    def cancel(self) -> None:
        self._session.cancel(self._id)
        if self._task is not None:
            self._task.cancel()
        self._arrived.clear()
        self._refund(self._held_bytes)
        self._ended = True
        self._changed.set()

    def on_reply(self, reply: Reply) -> None:
        if self._task is None and self._encoder.runs_now(reply):
            self._accept(reply)
            return
        self._backlog.append(self._session.hold(reply))
        if self._task is None:
            self._task = asyncio.create_task(self._encode_backlog())
            # A task that is cancelled before it starts would run no `finally`.
            self._task.add_done_callback(self._release_backlog)

    async def _encode_backlog(self) -> None:
        while self._backlog and not self._ended:
            reply = self._backlog[0]
            encoded: bytes | Exception | None = None
            if reply.failure is None and self._is_sent(reply):
                try:
                    encoded = await self._encoder.encode_later(reply, self._session)
                except Exception as error:
                    encoded = error.with_traceback(None)
            self._accept(reply, encoded)
            self._session.release(self._backlog.popleft())
        if not self._backlog:
            self._task = None

    def _release_backlog(self, task: asyncio.Task[None]) -> None:
        """Let go of the responses that were left when the stream ended early."""
        if task is self._task:
            self._task = None
            while self._backlog:
                self._session.release(self._backlog.pop())

    def _is_sent(self, reply: Reply) -> bool:
        return bool(reply.outputs or reply.parameters or self._single_response)

    def _accept(self, reply: Reply, encoded: bytes | Exception | None = None) -> None:
        """Queue a response for the client. It is encoded here unless `encoded` is given."""
        self._ended = reply.final
        self._changed.set()
        credit_bytes = cost_bytes(reply)
        if reply.failure is not None:
            self._arrived.append((reply.failure.as_error(), credit_bytes))
        elif isinstance(encoded, Exception):
            self._arrived.append((encoded, credit_bytes))
        elif not self._is_sent(reply):
            self._give_credit(credit_bytes)
        else:
            try:
                if encoded is None:
                    encoded = self._encoder.encode(reply, self._session.memory.read)
                self._keep(encoded, credit_bytes)
            except ChannelClosedError:
                self._arrived.append((LOST.as_error(), 0))
                raise
            except Exception as error:
                self._arrived.append((error.with_traceback(None), credit_bytes))

    def _keep(self, data: bytes, credit_bytes: int) -> None:
        if (account := self._account) is not None:
            if not account.has_room(len(data)):
                # End the stream, because skipping a response would leave a gap in it.
                self._session.cancel(self._id)
                self._ended = True
                raise no_room_error()
            account.add(len(data))
            self._held_bytes += len(data)
        self._arrived.append((data, credit_bytes))

    def _refund(self, size_bytes: int) -> None:
        if self._account is not None:
            self._held_bytes -= size_bytes
            self._account.remove(size_bytes)

    def _give_credit(self, credit_bytes: int) -> None:
        if not self._ended and (due_bytes := self._credit.add(credit_bytes)):
            self._session.send(StreamCredit(self._id, due_bytes))

"""The handlers of `ModelInfer` and `ModelStreamInfer`.

Both take requests that `framing` has parsed, and give responses that are already encoded. grpcio
cancels a handler when its deadline passes or its client goes, and the handler cancels its requests.
"""

import asyncio
from typing import Any, Final

from shoal.config.server.settings import Settings
from shoal.errors import Code, ShoalError
from shoal.frontend.buffers import no_room_error
from shoal.frontend.grpc.connections import MakeUnreadResponses, RunningCalls
from shoal.frontend.grpc.framing import InferRequest
from shoal.frontend.grpc.request import CallHeaders, MessageDecoder, read_version
from shoal.frontend.grpc.response import encode_response
from shoal.frontend.grpc.stream import InferStream
from shoal.frontend.inference.codec.reply import ReplyPlan
from shoal.frontend.inference.codec.request import DecodedRequest
from shoal.frontend.inference.service import Inference
from shoal.frontend.scheduler_client.catalog import TargetVersion
from shoal.frontend.scheduler_client.session import LOST, SchedulerSession
from shoal.ipc.channel import ChannelClosedError
from shoal.ipc.messages.inference import Reply

_UNCOUNTED_BYTES: Final = 4096  # Smaller responses do not count against --max-buffered-bytes.


class _UnaryCall:
    """Waits for the reply to one `ModelInfer`, and encodes it while its outputs can be read."""

    __slots__ = ("_id", "_plan", "_session", "outcome")

    def __init__(self, request: int, session: SchedulerSession, plan: ReplyPlan) -> None:
        self._id = request
        self._session = session
        self._plan = plan
        self.outcome: asyncio.Future[bytes | Exception] = asyncio.Future()

    def cancel(self) -> None:
        self._session.cancel(self._id)

    def on_reply(self, reply: Reply) -> None:
        outcome = self.outcome
        if outcome.done():  # The call was cancelled, and its handler has yet to notice.
            return
        if reply.failure is not None:
            outcome.set_result(reply.failure.as_error())
            return
        try:
            outcome.set_result(encode_response(reply, self._plan, self._session.memory.read))
        except ChannelClosedError:
            outcome.set_result(LOST.as_error())
            raise
        except ShoalError as error:
            # A copy: the traceback would keep this frame and the outputs alive, in a cycle.
            outcome.set_result(ShoalError(error.message, error.code))
        except Exception as error:
            outcome.set_result(error)


class InferenceHandlers:
    """The inference handlers, and the streams that are open."""

    def __init__(
        self,
        settings: Settings,
        inference: Inference,
        make_unread: MakeUnreadResponses,
        running: RunningCalls,
    ) -> None:
        self._inference = inference
        self._make_unread = make_unread
        self._running = running
        self._decoder = MessageDecoder(settings)
        self._streams: set[InferStream] = set()
        self._draining = False

    def stopping(self) -> None:
        """End each stream once it is answered. An idle one would delay the exit for ever."""
        self._draining = True
        for stream in self._streams:
            stream.drain()

    async def ModelInfer(self, request: InferRequest, context: Any) -> bytes:
        call = self._start(request, CallHeaders(context))
        self._running[context] = (request.message.model_name,)
        request.release()
        try:
            result = await call.outcome
        except asyncio.CancelledError:
            call.cancel()
            raise
        if isinstance(result, Exception):
            try:
                raise result
            finally:
                del call, result  # Or the traceback would keep the request alive, in a cycle.
        if len(result) > _UNCOUNTED_BYTES:
            self._count_until_sent(len(result), context)
        return result

    async def ModelStreamInfer(self, requests: Any, context: Any) -> None:
        """Read and write through `context`, so that neither direction waits for the other."""
        stream = InferStream(self._inference, self._decoder, context, self._make_unread(context))
        self._streams.add(stream)
        self._running[context] = stream
        if self._draining:
            stream.drain()
        try:
            await stream.run()
        finally:
            self._streams.remove(stream)

    def _count_until_sent(self, size_bytes: int, context: Any) -> None:
        """Count a response against --max-buffered-bytes until the current task ends.

        grpcio sends the response, and waits for the client to take it, in the handler's own task.
        """
        unread, task = self._make_unread(context), asyncio.current_task()
        assert task is not None
        if not unread.has_room(2 * size_bytes):  # grpcio makes a copy.
            raise no_room_error()
        unread.add(size_bytes)
        unread.begin_write(size_bytes)
        task.add_done_callback(lambda _: unread.close())

    def _start(self, request: InferRequest, headers: CallHeaders) -> _UnaryCall:
        message, raw = request.message, request.raw
        model = message.model_name

        def decode(target: TargetVersion, session: SchedulerSession) -> DecodedRequest:
            if target.spec.decoupled:
                text = f"model {model!r} is decoupled: use ModelStreamInfer, not ModelInfer"
                raise ShoalError(text, Code.UNSUPPORTED)
            return self._decoder.decode(message, raw, headers, target, session)

        version = read_version(message.model_version)
        return self._inference.begin(model, version, headers, decode, _UnaryCall)

"""One request to HTTP's `/infer`, from its body to its encoded reply."""

from collections.abc import Callable, Mapping

from msgspec import Struct

from shoal.errors import Code, ShoalError
from shoal.frontend.inference.codec.reply import EncodedReply, ReplyPlan, encode_reply
from shoal.frontend.inference.codec.request import (
    Buffer,
    DecodedRequest,
    decode_request,
    read_json_length,
)
from shoal.frontend.scheduler_client.catalog import TargetVersion
from shoal.frontend.scheduler_client.session import LOST, SchedulerSession
from shoal.ipc.channel import ChannelClosedError
from shoal.ipc.messages.inference import Reply

Respond = Callable[[EncodedReply | Exception], None]


class HttpInferCall(Struct, eq=False):
    """Decodes a request for `Inference.begin`, and then receives and encodes its reply.

    One is made for every request, so it is a `Struct`, whose constructor runs no Python code.
    """

    _body: Buffer
    _json_length: str | None  # The Inference-Header-Content-Length header.
    _forwarded: Mapping[str, str]  # The headers that become parameters of the request.
    _respond: Respond
    # These are set when the request has been submitted.
    _id: int = 0
    _session: SchedulerSession | None = None
    _plan: ReplyPlan | None = None

    @property
    def model(self) -> str:
        assert self._plan is not None
        return self._plan.spec.name

    def decode(self, target: TargetVersion, session: SchedulerSession) -> DecodedRequest:
        spec, body, header = target.spec, self._body, self._json_length
        if spec.decoupled:
            message = f"model {spec.name!r} is decoupled: use /generate_stream, not /infer"
            raise ShoalError(message, Code.UNSUPPORTED)
        length = None if header is None else read_json_length(header, len(body))
        regions = session.catalog.regions
        return decode_request(body, length, self._forwarded, spec, target.checker, regions)

    def on_submitted(
        self, request: int, session: SchedulerSession, plan: ReplyPlan
    ) -> "HttpInferCall":
        self._id, self._session, self._plan = request, session, plan
        self._body = b""  # The inputs are in shared memory now, so a queued request keeps no copy.
        return self

    def cancel(self) -> None:
        assert self._session is not None
        self._session.cancel(self._id)

    def report_errors_to(self, note_error: Callable[[Exception], None]) -> None:
        """Also tell `note_error` of a failure, including one in encoding a successful reply."""
        respond = self._respond

        def note_and_respond(result: EncodedReply | Exception) -> None:
            if isinstance(result, Exception):
                note_error(result)
            respond(result)

        self._respond = note_and_respond

    def on_reply(self, reply: Reply) -> None:
        if reply.failure is not None:
            self._respond(reply.failure.as_error())
            return
        assert self._session is not None and self._plan is not None
        result: EncodedReply | Exception
        try:
            result = encode_reply(reply, self._plan, self._session.memory.read)
        except ChannelClosedError:
            self._respond(LOST.as_error())
            raise
        except ShoalError as error:
            # Pass on a copy. The original's traceback would keep this frame, and with it the
            # outputs, alive in a reference cycle.
            result = ShoalError(error.message, error.code)
        except Exception as error:
            result = error
        self._respond(result)

"""One inference: decode, place in shared memory, submit, encode.

Falcon's route and the tuned worker's short cut both come here, and differ only in how the bytes
arrive and leave. gRPC comes here too, with a codec of its own.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from time import monotonic_ns
from typing import Final, TypeVar

from shoal.config.server.options import header_pattern
from shoal.config.server.restrictions import parse_restrictions
from shoal.config.server.settings import Settings
from shoal.config.server.tracing import OPENTELEMETRY, tracing_of
from shoal.errors import Code, ShoalError
from shoal.frontend.access_log import note_request_id
from shoal.frontend.inference.codec.generate import decode_generate, encode_generate
from shoal.frontend.inference.codec.reply import EncodedReply, ReplyPlan, encode_reply
from shoal.frontend.inference.codec.request import (
    Buffer,
    DecodedRequest,
    decode_request,
    read_json_length,
)
from shoal.frontend.inference.inputs import copy_in, gather_in, leave_in
from shoal.frontend.inference.uploads import Upload
from shoal.frontend.parameters import Headers, forwarded_headers
from shoal.frontend.scheduler_client.catalog import Target
from shoal.frontend.scheduler_client.link import Link
from shoal.frontend.scheduler_client.response_stream import ResponseStream
from shoal.frontend.scheduler_client.session import LOST, Caller, Session
from shoal.ipc.channel import ChannelClosedError
from shoal.ipc.messages.inference import (
    MAX_SEQUENCE_ID_CHARACTERS,
    SEQUENCE_START,
    Infer,
    Refused,
    Reply,
    SequenceRequestLost,
)
from shoal.ipc.shm.arena import MemoryFullError
from shoal.ipc.shm.digests import digest_of

Respond = Callable[[EncodedReply | Exception], None]
Submit = Callable[[Infer, int], None]  # Sends a traced request, for this version of its model.
Decode = Callable[[Target, Session], DecodedRequest]
CallerT = TypeVar("CallerT", bound=Caller)

_USUAL_DETAILS_BYTES: Final = 4096
_REASON_CHARACTERS: Final = 300  # The scheduler keeps one for each sequence that was cut.


class Call:
    """A request that the scheduler has."""

    __slots__ = ("_id", "_plan", "_respond", "_session")

    def __init__(self, request: int, session: Session, plan: ReplyPlan, respond: Respond) -> None:
        self._id = request
        self._session = session
        self._plan = plan
        self._respond = respond

    @property
    def model(self) -> str:
        return self._plan.spec.name

    def cancel(self) -> None:
        self._session.cancel(self._id)

    def on_reply(self, reply: Reply) -> None:
        if reply.failure is not None:
            self._respond(reply.failure.as_error())
            return
        result: EncodedReply | Exception
        try:
            result = encode_reply(reply, self._plan, self._session.memory.read)
        except ChannelClosedError:
            self._respond(LOST.as_error())
            raise
        except ShoalError as error:
            # A copy: the traceback would keep this frame and the outputs alive, in a cycle.
            result = ShoalError(error.message, error.code)
        except Exception as error:
            result = error
        self._respond(result)


class Inference:
    def __init__(self, settings: Settings, link: Link) -> None:
        self._link = link
        pattern = settings.http_header_forward_pattern
        self._forward_pattern = header_pattern(pattern) if pattern else None
        restrictions = parse_restrictions(settings.http_restricted_api)
        self._secret_headers = {restriction.header.lower() for restriction in restrictions}

    def start(
        self,
        model: str,
        version: str,
        headers: Headers,
        json_length: str | None,
        body: Buffer | Upload,
        respond: Respond,
        submit: Submit | None = None,
    ) -> Call:
        """Raises, with nothing queued, or else calls `respond` once, later.

        It never yields between reading the catalog and submitting: a reload relies on that.
        """
        session = self._link.session()
        data = body.view if type(body) is Upload else body
        forwarded = self.forwarded(headers) if self._forward_pattern else {}
        try:  # As `_route` does, but without making a closure for every request.
            target = session.catalog.choose(model, version)
            request = _decode_http(data, json_length, forwarded, target, session)
        except ShoalError:
            decode = partial(_decode_http, data, json_length, forwarded)
            if (found := _find_lingering(session, model, version, decode)) is None:
                raise
            target, request = found
        infer = _submit(request, body, target, version, session, submit)
        call = Call(infer, session, _reply_plan(request, target), respond)
        session.expect(infer, call)
        return call

    def begin(
        self,
        model: str,
        version: str,
        headers: Headers,
        decode: Decode,
        make_caller: Callable[[int, Session, ReplyPlan], CallerT],
        submit: Submit | None = None,
    ) -> CallerT:
        """`start`, for any wire format. The caller that it makes gets the request's replies."""
        session = self._link.session()
        target, request = _route(session, model, version, decode)
        infer = _submit(request, b"", target, version, session, submit)
        caller = make_caller(infer, session, _reply_plan(request, target))
        session.expect(infer, caller)
        return caller

    def generate(self, model: str, version: str, headers: Headers, body: bytes) -> ResponseStream:
        forwarded = self.forwarded(headers)

        def decode(target: Target, session: Session) -> DecodedRequest:
            return decode_generate(body, forwarded, target.spec, target.signature)

        return self.begin(model, version, headers, decode, _generated)

    def cut_sequence(
        self, model: str, version: str, sequence_id: int | str, error: Exception
    ) -> None:
        """For a request that `begin` refused, if the next may have been sent without waiting."""
        with suppress(ShoalError):  # Without a scheduler or the model, there is no sequence.
            session = self._link.session()
            session.catalog.choose(model, version)
            _cut_sequence(session, model, version, sequence_id, error)

    def forwarded(self, headers: Headers) -> dict[str, str]:
        """Those that `--http-header-forward-pattern` makes into parameters."""
        if (pattern := self._forward_pattern) is None:
            return {}
        # In HTTP, unlike gRPC, the spaces around a value are no part of it.
        trimmed = ((name, value.strip(b" \t")) for name, value in headers)
        return forwarded_headers(trimmed, pattern, self._secret_headers)

    def close(self) -> None:
        """The process is about to exit."""


def inference_for(settings: Settings, link: Link) -> Inference:
    tracing = tracing_of(settings, os.environ)
    if tracing.mode != OPENTELEMETRY:
        return Inference(settings, link)
    from shoal.frontend.tracing.inference import TracingInference  # Slow, and an extra.

    return TracingInference(settings, link, tracing)


def _decode_http(
    body: Buffer,
    json_length: str | None,
    forwarded: Mapping[str, str],
    target: Target,
    session: Session,
) -> DecodedRequest:
    spec = target.spec
    if spec.decoupled:
        message = f"model {spec.name!r} is decoupled: use /generate_stream, not /infer"
        raise ShoalError(message, Code.UNSUPPORTED)
    length = None if json_length is None else read_json_length(json_length, len(body))
    return decode_request(body, length, forwarded, spec, target.signature, session.catalog.regions)


def _generated(request: int, session: Session, plan: ReplyPlan) -> ResponseStream:
    encode = partial(encode_generate, plan.spec.name, plan.request_id)
    return ResponseStream(request, session, encode, whole=not plan.spec.decoupled)


def _route(
    session: Session, model: str, version: str, decode: Decode
) -> tuple[Target, DecodedRequest]:
    try:
        target = session.catalog.choose(model, version)
        return target, decode(target, session)
    except ShoalError:
        if (found := _find_lingering(session, model, version, decode)) is None:
            raise
        return found


def _find_lingering(
    session: Session, model: str, version: str, decode: Decode
) -> tuple[Target, DecodedRequest] | None:
    """The scheduler finds a sequence's generation, but only for a request that reaches it.

    One that the present generation cannot take may continue a sequence on one that was replaced.
    """
    for target in session.catalog.lingering(model, version):
        with suppress(ShoalError):
            if _continues(request := decode(target, session)):
                return target, request
    return None


def _reply_plan(request: DecodedRequest, target: Target) -> ReplyPlan:
    request_id = ""
    if request.details:
        request_id = request.details.id
        note_request_id(request_id)
    return ReplyPlan(target.spec, request_id, request.outputs, request.default_form)


def _cut_sequence(
    session: Session, model: str, version: str, sequence_id: int | str, error: Exception
) -> None:
    if sequence_id and len(str(sequence_id)) <= MAX_SEQUENCE_ID_CHARACTERS:
        reason = error.message if isinstance(error, ShoalError) else "the frontend failed"
        named = int(version) if version else None
        session.send(SequenceRequestLost(model, named, sequence_id, reason[:_REASON_CHARACTERS]))


def _continues(request: DecodedRequest) -> bool:
    details = request.details
    return bool(details and details.correlation_id and not details.flags & SEQUENCE_START)


def _submit(
    request: DecodedRequest,
    body: Buffer | Upload,
    target: Target,
    version: str,
    session: Session,
    submit: Submit | None,
) -> int:
    """Returns the request's id, which the session must be told to expect in the same turn."""
    try:
        if request.details_bytes > _USUAL_DETAILS_BYTES:
            session.require_room_for_details()
        if request.tail_offset is not None and type(body) is Upload and body.lies_in(session):
            inputs, size_bytes = leave_in(request, body, request.tail_offset)
        elif request.windows:
            inputs, size_bytes = gather_in(request, request.windows, session)
        else:
            inputs, size_bytes = copy_in(request, session)
    except MemoryFullError as error:
        session.send(Refused(target.generation))
        if request.details is not None:
            _cut_sequence(session, target.spec.name, version, request.details.correlation_id, error)
        raise
    infer = Infer(
        next(session.ids),
        target.generation,
        request.rows,
        size_bytes + request.details_bytes,
        inputs,
        list(request.outputs) if request.outputs else None,
        request.details,
        version != "",
    )
    if target.hashed:
        started_ns = monotonic_ns()
        for tensor, content in zip(inputs, request.contents, strict=True):
            tensor.digest = digest_of(content, session.catalog.secret)
        infer.hashing_ns = monotonic_ns() - started_ns
    if submit is None:
        session.submit(infer)
    else:
        submit(infer, target.version)
    return infer.id

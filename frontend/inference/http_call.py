"""One request to HTTP's `/infer`, from its body to its encoded reply."""

import asyncio
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Final

from msgspec import Struct

from shoal.config.datatypes import BYTES
from shoal.errors import Code, ShoalError
from shoal.frontend.client_shm.regions import Regions
from shoal.frontend.inference.bodies import inflated
from shoal.frontend.inference.codec.compression import compress
from shoal.frontend.inference.codec.document import parse_request
from shoal.frontend.inference.codec.reply import (
    EncodedReply,
    ReplyPlan,
    encode_reply,
    reply_parts,
)
from shoal.frontend.inference.codec.request import (
    Buffer,
    DecodedRequest,
    decode_request,
    read_json_length,
)
from shoal.frontend.inference.codec_jobs import DecodeJob, EncodeJob
from shoal.frontend.inference.costs import (
    MAX_INLINE_COPY_BYTES,
    TRIVIAL_BODY_BYTES,
    TRIVIAL_OUTPUT_BYTES,
    Cost,
    reply_cost,
    request_cost,
)
from shoal.frontend.inference.offloader import Offloader
from shoal.frontend.scheduler_client.catalog import TargetVersion
from shoal.frontend.scheduler_client.segment_calls import TensorReader
from shoal.frontend.scheduler_client.session import LOST, SchedulerSession
from shoal.ipc.channel import ChannelClosedError
from shoal.ipc.messages.inference import Reply

Respond = Callable[[EncodedReply | Exception], None]

_MIN_ELEMENT_BYTES: Final = 4  # An empty BYTES element has just its length.
_RAW_BYTES_PER_ELEMENT: Final = 64  # Framing this much of a raw body costs as much as one element.


class HttpInferCall(Struct, eq=False):
    """Decodes a request for `Inference.begin`, and then receives and encodes its reply.

    One is made for every request, so it is a `Struct`, whose constructor runs no Python code.
    """

    _body: Buffer
    _json_length: str | None  # The Inference-Header-Content-Length header.
    _forwarded: Mapping[str, str]  # The headers that become parameters of the request.
    _respond: Respond
    _offloader: Offloader
    model: str
    _encoding: str | None = None  # How to compress the reply.
    # These are set when the request has been submitted.
    _id: int = 0
    _session: SchedulerSession | None = None
    _plan: ReplyPlan | None = None
    task: asyncio.Task[None] | None = None  # Decodes a costly request, or encodes a costly reply.

    def decode(self, target: TargetVersion, session: SchedulerSession) -> DecodedRequest:
        spec, body, header = target.spec, self._body, self._json_length
        if spec.decoupled:
            raise _decoupled(target)
        length = None if header is None else read_json_length(header, len(body))
        regions = session.catalog.regions
        return decode_request(body, length, self._forwarded, spec, target.checker, regions)

    def as_job(self, inflate_bytes: int) -> DecodeJob:
        """Return a job that takes the place of `decode`, and let go of the body."""
        self._body = b""
        return _DecodeInfer(self._json_length, dict(self._forwarded), inflate_bytes)

    def on_submitted(
        self, request: int, session: SchedulerSession, plan: ReplyPlan
    ) -> "HttpInferCall":
        self._id, self._session, self._plan = request, session, plan
        self._body = b""  # The inputs are in shared memory now, so a queued request keeps no copy.
        return self

    def cancel(self) -> None:
        if self.task is not None:
            self.task.cancel()
            self.task = None
        if self._session is not None:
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
        for tensor in reply.outputs:
            if tensor.size_bytes > TRIVIAL_OUTPUT_BYTES:
                if self._encode_later(reply, self._session, self._plan):
                    return
                break
        result: EncodedReply | Exception
        try:
            result = encode_reply(reply, self._plan, self._session.memory.read)
            if self._encoding is not None:
                result.body = compress(result.body, self._encoding)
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

    def _encode_later(self, reply: Reply, session: SchedulerSession, plan: ReplyPlan) -> bool:
        """Pass the reply to the offloader, or return False if it can be encoded at once."""
        cost = reply_cost(reply, plan, is_compressed=self._encoding is not None)
        if self._offloader.runs_now(cost):
            return False
        job = _EncodeInfer(self._encoding)
        self.task = self._offloader.start_reply(job, reply, plan, session, cost, self._on_encoded)
        return True

    def _on_encoded(self, outcome: "tuple[_JsonLength, bytes] | Exception") -> None:
        self.task = None
        if isinstance(outcome, Exception):
            self._respond(outcome)
        else:
            self._respond(EncodedReply(outcome[1], outcome[0].size_bytes))


class _DecodeInfer(DecodeJob):
    json_length: str | None
    forwarded: dict[str, str]
    inflate_bytes: int

    def decode(self, body: Buffer, target: TargetVersion, regions: Regions) -> DecodedRequest:
        body = inflated(body, self.inflate_bytes)
        if target.spec.decoupled:
            raise _decoupled(target)
        length = read_json_length(self.json_length, len(body))
        return decode_request(body, length, self.forwarded, target.spec, target.checker, regions)


class _JsonLength(Struct):
    size_bytes: int | None  # None if no binary tail follows the JSON.


class _EncodeInfer(EncodeJob[_JsonLength]):
    encoding: str | None

    def encode(
        self, reply: Reply, plan: ReplyPlan, read: TensorReader
    ) -> tuple[_JsonLength, Sequence[Buffer]]:
        text, tail = reply_parts(reply, plan, read)
        parts = [text, *tail]
        if self.encoding is not None:
            parts = [compress(b"".join(parts), self.encoding)]
        return _JsonLength(len(text) if tail else None), parts


def infer_cost(
    body: Buffer,
    json_length: str | None,
    is_in_arena: bool,
    targets: Sequence[TargetVersion],
    allows_regions: bool,
) -> Cost:
    """Estimate the cost of a body. Its JSON is read only if that is trivial and could matter."""
    try:
        length = read_json_length(json_length, len(body))
    except ShoalError:
        return Cost()  # Decoding fails at once.
    text_bytes = len(body) if length is None else length
    tensor_bytes, elements = len(body) - text_bytes, 0
    has_strings = False
    for target in targets:
        has_strings |= target.takes_bytes and tensor_bytes > 0
    if length == 0:
        elements = has_strings * tensor_bytes // _RAW_BYTES_PER_ELEMENT
    elif text_bytes > TRIVIAL_BODY_BYTES:  # Assume the worst.
        elements = has_strings * tensor_bytes // _MIN_ELEMENT_BYTES
        if allows_regions:
            tensor_bytes, is_in_arena = tensor_bytes + MAX_INLINE_COPY_BYTES, False
    elif has_strings or allows_regions:
        elements, region_bytes = _declared_sizes(body[:text_bytes])
        tensor_bytes, is_in_arena = tensor_bytes + region_bytes, is_in_arena and not region_bytes
    return request_cost(
        targets,
        parsed_bytes=text_bytes,
        elements=elements,
        tensor_bytes=tensor_bytes,
        is_in_arena=is_in_arena,
    )


def _declared_sizes(text: Buffer) -> tuple[int, int]:
    """Return how many BYTES elements a request declares, and how many bytes in regions."""
    elements = region_bytes = 0
    with suppress(ShoalError):
        for tensor in parse_request(text).inputs:
            if tensor.parameters:  # It is in the binary tail, or in a region.
                elements += math.prod(tensor.shape) if tensor.datatype == BYTES else 0
                size_bytes = tensor.parameters.get("shared_memory_byte_size")
                region_bytes += max(size_bytes, 0) if type(size_bytes) is int else 0
    return elements, region_bytes


def _decoupled(target: TargetVersion) -> ShoalError:
    message = f"model {target.spec.name!r} is decoupled: use /generate_stream, not /infer"
    return ShoalError(message, Code.UNSUPPORTED)

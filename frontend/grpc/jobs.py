"""The work on a gRPC message that may be too costly for the event loop, as jobs for a helper."""

from collections.abc import Callable, Sequence
from typing import Any, Final, TypeVar

from google.protobuf.message import DecodeError

from shoal.errors import ShoalError
from shoal.frontend.client_shm.regions import Regions
from shoal.frontend.grpc.framing import malformed_error, parse_request, parse_without_inputs
from shoal.frontend.grpc.request import RequestNames, decode_message, names_of
from shoal.frontend.grpc.schemas import pb
from shoal.frontend.grpc.transport.carrier import SizeLimit
from shoal.frontend.inference.bodies import inflated
from shoal.frontend.inference.codec.compression import decompress
from shoal.frontend.inference.codec.request import Buffer, DecodedRequest
from shoal.frontend.inference.codec_jobs import DecodeJob
from shoal.frontend.inference.costs import MAX_INLINE_TEXT_BYTES
from shoal.frontend.offload.jobs import HelperJob, ResultT, shortened
from shoal.frontend.offload.pool import Helpers
from shoal.frontend.offload.process import Input, JobOutput
from shoal.frontend.scheduler_client.catalog import TargetVersion
from shoal.frontend.statuses import HttpError

_MAX_LOAD_PARAMETERS: Final = 1 << 14  # More than the files that a load may have.
_MAX_ID_CHARACTERS: Final = 1 << 19  # So that the names fit in a job's result.

_Parsed = TypeVar("_Parsed")


class ReadNames(HelperJob[RequestNames]):
    """Finds the model that a message is for, which must be known before it can be decoded."""

    inflate_bytes: int  # The most that the message may inflate to, or 0 if it is not compressed.

    def run(self, inputs: Sequence[Buffer]) -> tuple[RequestNames, Sequence[Buffer]]:
        names = names_of(_parse(parse_without_inputs, inputs[0], self.inflate_bytes))
        names.model, names.version = shortened(names.model), shortened(names.version)
        names.id = names.id[:_MAX_ID_CHARACTERS]
        if isinstance(names.sequence_id, str):
            names.sequence_id = shortened(names.sequence_id)
        return names, []


class DecodeMessage(DecodeJob):
    inflate_bytes: int
    forwarded: dict[str, str]
    in_stream: bool

    def decode(self, body: Buffer, target: TargetVersion, regions: Regions) -> DecodedRequest:
        given = _parse(parse_request, body, self.inflate_bytes)
        return decode_message(given, self.forwarded, self.in_stream, target, regions)


class CompactLoad(HelperJob[None]):
    """Encodes a load again without what it repeats or does not use, so that it parses quickly."""

    inflate_bytes: int

    def run(self, inputs: Sequence[Buffer]) -> tuple[None, Sequence[Buffer]]:
        request_class: Any = pb.RepositoryModelLoadRequest
        try:
            request = request_class.FromString(bytes(inflated(inputs[0], self.inflate_bytes)))
        except DecodeError:
            raise malformed_error(request_class) from None
        if len(request.parameters) > _MAX_LOAD_PARAMETERS:
            raise ShoalError(f"the request has more than {_MAX_LOAD_PARAMETERS} parameters")
        request.DiscardUnknownFields()
        request.model_name = shortened(request.model_name)
        return None, [request.SerializeToString()]


def inflate_on_loop(data: Buffer, limit: SizeLimit) -> bytes | None:
    """Decompress a message, or return None if it is too large for the event loop."""
    try:
        if len(data) <= MAX_INLINE_TEXT_BYTES:
            return decompress(data, min(limit.size_bytes, MAX_INLINE_TEXT_BYTES))
    except HttpError:  # Which means that it is too large.
        if limit.size_bytes <= MAX_INLINE_TEXT_BYTES:
            raise limit.error() from None
    return None


async def run_on_message(
    helpers: Helpers, job: HelperJob[ResultT], message: Input, limit: SizeLimit
) -> JobOutput[ResultT]:
    """Run a job that may find that its message inflates beyond `limit`."""
    try:
        return await helpers.run(job, [message], is_long=True)
    except HttpError:
        raise limit.error() from None


def _parse(parse: Callable[[Buffer], _Parsed], message: Buffer, inflate_bytes: int) -> _Parsed:
    try:
        return parse(inflated(message, inflate_bytes))
    except DecodeError:
        raise malformed_error(pb.ModelInferRequest) from None

"""Decodes and checks a `ModelInferRequest`, down to the binary form of each input."""

from collections.abc import Iterator, Mapping
from typing import Any, Final

from shoal.config.server.options import header_pattern
from shoal.config.server.restrictions import GRPC, parse_restrictions
from shoal.config.server.settings import Settings
from shoal.errors import ShoalError, quote
from shoal.frontend.client_shm.regions import REGION, Regions
from shoal.frontend.grpc.calls import headers_of
from shoal.frontend.grpc.contents import from_contents
from shoal.frontend.inference.codec.document import MAX_FIELDS, WireInput, WireOutput
from shoal.frontend.inference.codec.request import (
    Buffer,
    DecodedRequest,
    OutputForm,
    check_content,
    output_forms,
)
from shoal.frontend.parameters import Headers, forwarded_headers, read_details, read_flag
from shoal.frontend.scheduler_client.catalog import TargetVersion
from shoal.frontend.scheduler_client.session import SchedulerSession

_EMPTY_FINAL: Final = "triton_enable_empty_final_response"
_SECRET_PREFIX: Final = b"triton-grpc-protocol-"
# Only this much of a shape is read. No model has more dimensions, so a longer one fails anyway.
_SHAPE: Final = slice(1 << 20)
_PLAIN: Final = OutputForm()
_NONE: Final[Mapping[str, str]] = {}


class CallHeaders:
    """A call's metadata as HTTP headers. It is read only when iterated, as few calls need it."""

    __slots__ = ("_context",)

    def __init__(self, context: Any) -> None:
        self._context = context

    def __iter__(self) -> Iterator[tuple[bytes, bytes]]:
        return headers_of(self._context)


class MessageDecoder:
    """Turns a message into the same `DecodedRequest` that an HTTP body becomes."""

    def __init__(self, settings: Settings) -> None:
        pattern = settings.grpc_header_forward_pattern
        self._forward_pattern = header_pattern(pattern) if pattern else None
        restrictions = parse_restrictions(settings.http_restricted_api)
        restrictions += parse_restrictions(settings.grpc_restricted_protocol, GRPC)
        self._secret_headers = {restriction.header.lower() for restriction in restrictions}

    def decode(
        self,
        message: Any,
        raw: list[Buffer],
        headers: Headers,
        target: TargetVersion,
        session: SchedulerSession,
    ) -> DecodedRequest:
        checker, regions = target.checker, session.catalog.regions
        given = message.inputs[:]  # Iterating over a list is several times quicker.
        inputs = [WireInput(one.name, one.datatype, tuple(one.shape[_SHAPE])) for one in given]
        for tensor in inputs:
            if tensor.shape and min(tensor.shape) < 0:
                shape = quote(list(tensor.shape))
                raise ShoalError(f"input {quote(tensor.name)} has a negative dimension: {shape}")
        request = DecodedRequest(inputs, [], checker.check_inputs(inputs))
        _read_contents(request, given, raw, regions)
        if message.parameters or message.id or self._forward_pattern:
            details = read_details(message.id, _own_parameters(message), self._forwarded(headers))
            request.details, request.details_bytes = details
        if outputs := message.outputs[:]:
            asked = [_output(one) if one.parameters else WireOutput(one.name) for one in outputs]
            request.outputs = output_forms(asked, _PLAIN, checker, regions)
        return request

    def _forwarded(self, headers: Headers) -> Mapping[str, str]:
        if self._forward_pattern is None:
            return _NONE
        public = (one for one in headers if not one[0].startswith(_SECRET_PREFIX))
        return forwarded_headers(public, self._forward_pattern, self._secret_headers)


def read_version(version: str) -> str:
    """Return a request's version unchanged, or raise unless it is empty or a number."""
    if version and not (version.isascii() and version.isdigit()):
        raise ShoalError(f"a model's version must be a number, not {quote(version)}")
    return version


def wants_empty_final(message: Any) -> bool:
    """Whether the client wants an empty message to tell it that a decoupled request has ended."""
    parameters = message.parameters  # Indexing a protobuf map with a missing key would add the key.
    return _EMPTY_FINAL in parameters and bool(parameters[_EMPTY_FINAL].bool_param)


def sequence_id_of(message: Any) -> int | str:
    """Return a request's sequence id, even if the request is malformed. 0 if it has none."""
    if "sequence_id" not in message.parameters:
        return 0
    given = message.parameters["sequence_id"]
    return str(given.string_param) or int(given.int64_param or given.uint64_param) % (1 << 64)


def _own_parameters(message: Any) -> dict[str, object]:
    """Return the request's own parameters, in the form that they have over HTTP."""
    parameters = _values(message.parameters)
    if _EMPTY_FINAL in parameters:
        read_flag(parameters, _EMPTY_FINAL)
        del parameters[_EMPTY_FINAL]
    sequence_id = parameters.get("sequence_id")
    if type(sequence_id) is int and sequence_id < 0:  # It is sent as an int64, which Triton casts.
        parameters["sequence_id"] = sequence_id + (1 << 64)
    return parameters


def _values(parameters: Any) -> dict[str, object]:
    if len(parameters) > MAX_FIELDS:
        raise ShoalError(f"the request has more than {MAX_FIELDS} parameters")
    values = {}
    for key in parameters:
        parameter = parameters[key]
        if (field := parameter.WhichOneof("parameter_choice")) is None:
            raise ShoalError(f"parameter {quote(key)} has no value")
        values[key] = getattr(parameter, field)
    return values


def _read_contents(
    request: DecodedRequest, given: list[Any], raw: list[Buffer], regions: Regions
) -> None:
    """Find each input's bytes: in the client's shared memory, in typed fields, or in `raw`.

    As in Triton, an input that lies in shared memory takes no entry of `raw`.
    """
    taken = 0
    for index, source in enumerate(given):
        tensor = request.inputs[index]
        content: Buffer
        if source.parameters and REGION in source.parameters:
            if source.HasField("contents"):
                raise ShoalError(f"input {tensor.name!r} has both {REGION!r} and 'contents'")
            parameters = _values(source.parameters)
            window = regions.input_window(tensor.name, tensor.datatype, tensor.shape, parameters)
            request.windows = request.windows or {}
            request.windows[index] = window
            content = b""
        elif source.HasField("contents"):
            if raw:
                raise ShoalError(
                    f"input {tensor.name!r} has 'contents', but the request has "
                    "'raw_input_contents'; use one or the other for all inputs"
                )
            content = from_contents(tensor, source.contents)
        elif taken < len(raw):
            content = raw[taken]
            taken += 1
            check_content(tensor, content)
        elif 0 in tensor.shape and not raw:
            content = b""
        else:
            raise ShoalError(
                f"input {tensor.name!r} has no data: it needs 'contents', "
                "or an entry in 'raw_input_contents'"
            )
        request.contents.append(content)
    if taken < len(raw) and any(raw[taken:]):
        raise ShoalError(
            f"'raw_input_contents' has {len(raw)} entries, but the inputs take only {taken}"
        )


def _output(output: Any) -> WireOutput:
    parameters = _values(output.parameters)
    parameters.pop("binary_data", None)  # It only has a meaning over HTTP.
    if parameters.get("classification") == 0:
        subject = f"parameter 'classification' of output {quote(output.name)}"
        raise ShoalError(f"{subject} must be 1 or more")
    return WireOutput(output.name, parameters)

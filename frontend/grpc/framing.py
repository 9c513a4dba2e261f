"""Just enough of protobuf's framing to take tensors out of a message, and to put them into one.

protobuf itself would copy each tensor twice more in either direction. It still reads and writes
every other field.
"""

from contextlib import suppress
from typing import Any, Final

from google.protobuf.message import DecodeError
from msgspec import Struct

from shoal.errors import Code, ShoalError
from shoal.frontend.grpc.schemas import pb
from shoal.frontend.inference.codec.document import MAX_FIELDS
from shoal.frontend.inference.codec.request import Buffer
from shoal.frontend.inference.costs import MAX_INLINE_TEXT_BYTES

# Stepping over a field takes about a microsecond. Up to the first number of them are read as their
# message arrives, and up to the second once the loop has time.
MAX_FIELDS_AT_ONCE: Final = 384
MAX_FIELDS_ON_LOOP: Final = 4096

_SMALL_BYTES: Final = 16 << 10  # Below this, protobuf's copies cost less than avoiding them.
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES: Final = {1: 8, 5: 4}  # By wire type.
# The wire types that open and close a group. proto3 never writes one, but its parser skips them.
_GROUP_STEPS: Final = {3: 1, 4: -1}
_INPUT_KEY: Final = 5 << 3 | _DELIMITED
_RAW_INPUT_KEY: Final = 7 << 3 | _DELIMITED
_MAX_KEY_BYTES: Final = 5
_MAX_LENGTH_BYTES: Final = 5  # No encoder writes more, and protobuf's releases disagree about more.
_UINT64: Final = 2**64 - 1  # protobuf drops a varint's higher bits.
_parse: Final = pb.ModelInferRequest.FromString


class InferRequest(Struct, gc=False):
    """A parsed `ModelInferRequest`, with its raw tensors kept apart."""

    message: Any  # If it was large, it lacks its `raw_input_contents`.
    raw: list[Buffer]  # The entries of `raw_input_contents`.
    size_bytes: int
    parsed_bytes: int  # How much of it protobuf has to parse.
    raw_offset: int | None = None  # Where the first of `raw` lies in a large message.
    is_packed: bool = False  # Whether the others follow it there, with nothing between them.

    def pack_tensors(self, data: memoryview) -> None:
        """Move the tensors together, in the message that they are views of. This destroys it."""
        if (offset := self.raw_offset) is None:
            return
        for index, tensor in enumerate(self.raw):
            place = data[offset : (offset := offset + len(tensor))]
            if index:
                place[:] = tensor
                self.raw[index] = place
        self.is_packed = True


class _Fields(Struct, gc=False):
    """A message, divided at its top level."""

    rest: list[memoryview]  # Every field but the raw tensors, each with its key.
    spans: list[slice]  # Where each raw tensor lies.


def parse_request(data: Buffer) -> InferRequest:
    """Parse a `ModelInferRequest`. Raises `DecodeError`, as protobuf's own parser does."""
    if len(data) <= _SMALL_BYTES or (fields := _divide(memoryview(data), MAX_FIELDS)) is None:
        message = _parse(data)
        return InferRequest(message, message.raw_input_contents[:], len(data), len(data))
    return _from_fields(data, fields.rest, fields)


def parse_on_loop(data: Buffer, max_fields: int) -> InferRequest | None:
    """As `parse_request`, but return None if that could take long.

    If only the inputs could, they are left out. The result then gives the request's names, and its
    `parsed_bytes` shows that it must be parsed again in a helper.
    """
    if len(data) <= _SMALL_BYTES:
        return parse_request(data)
    try:
        fields = _divide(memoryview(data), max_fields)
    except ShoalError:
        return None
    if fields is None:
        return None
    rest = fields.rest
    if sum(map(len, rest)) > MAX_INLINE_TEXT_BYTES:
        rest = _without_inputs(rest)
        if sum(map(len, rest)) > MAX_INLINE_TEXT_BYTES:
            return None
    return _from_fields(data, rest, fields)


def parse_without_inputs(data: Buffer) -> Any:
    """Parse just enough of a `ModelInferRequest` for its names. Its inputs may be left out."""
    if len(data) <= _SMALL_BYTES or (fields := _divide(memoryview(data), MAX_FIELDS)) is None:
        return _parse(data)
    return _parse(b"".join(_without_inputs(fields.rest)))


def tensor_spans(data: Buffer) -> list[slice]:
    """Return where the raw tensors lie in a valid message. It may find none."""
    fields = _divide(memoryview(data), MAX_FIELDS) if data else None
    return [] if fields is None else fields.spans


def tensor_offset(start: bytes) -> int:
    """Return where the first raw tensor begins, if the start of a message shows that, or else 0."""
    position = 0
    with suppress(IndexError, DecodeError):
        while (key := start[position]) & 0x87 == _DELIMITED:  # As all of a request's fields are.
            size_bytes, position = _read_varint(start, position + 1)
            if key == _RAW_INPUT_KEY:
                return position
            position += size_bytes
    return 0


def malformed_error(request_class: Any) -> ShoalError:
    message = f"the request is not a valid {request_class.__name__}"
    return ShoalError(message, Code.INTERNAL)  # gRPC's own status for this.


def field_head(number: int, size_bytes: int) -> bytes:
    """Return the key and the length that precede a field's bytes. `number` must be under 16."""
    head = [number << 3 | _DELIMITED]
    while size_bytes > 0x7F:
        head.append(size_bytes & 0x7F | 0x80)
        size_bytes >>= 7
    head.append(size_bytes)
    return bytes(head)


def _without_inputs(fields: list[memoryview]) -> list[memoryview]:
    return [field for field in fields if field[0] != _INPUT_KEY]


def _from_fields(data: Buffer, parsed: list[memoryview], fields: _Fields) -> InferRequest:
    view, spans = memoryview(data), fields.spans
    return InferRequest(
        _parse(b"".join(parsed)),
        [view[span] for span in spans],
        len(data),
        sum(map(len, fields.rest)),
        spans[0].start if spans else None,
    )


def _divide(data: memoryview, max_fields: int) -> _Fields | None:
    """Separate the raw tensors from the other fields, without copying any.

    Returns None for an unusual encoding, which only protobuf can accept or refuse.
    """
    fields = _Fields([], [])
    end = depth = 0
    has_overlong_length = False
    for _ in range(max_fields):
        start = end
        key, end = _read_varint(data, start)
        if end - start > _MAX_KEY_BYTES:
            raise DecodeError
        if key & 7 == _DELIMITED:
            size_bytes, content = _read_varint(data, end)
            has_overlong_length |= content - end > _MAX_LENGTH_BYTES
            end = content + size_bytes
        elif key & 7 == _VARINT:
            _, end = _read_varint(data, end)
        elif key & 7 in _FIXED_BYTES:
            end += _FIXED_BYTES[key & 7]
        elif key & 7 in _GROUP_STEPS:
            depth += _GROUP_STEPS[key & 7]
        else:
            raise DecodeError
        if key == _RAW_INPUT_KEY and not depth:
            fields.spans.append(slice(content, end))
        else:
            fields.rest.append(data[start:end])
        if end == len(data):  # If it is past the end, the next read fails.
            return None if has_overlong_length else fields
    raise ShoalError(f"the request has more than {max_fields} tensors and parameters")


def _read_varint(data: Buffer, position: int) -> tuple[int, int]:
    value = shift = 0
    try:
        while (byte := data[position]) > 0x7F:
            value |= (byte & 0x7F) << shift
            position += 1
            shift += 7
            if shift > 63:
                raise DecodeError
    except IndexError:
        raise DecodeError from None
    return (value | byte << shift) & _UINT64, position + 1

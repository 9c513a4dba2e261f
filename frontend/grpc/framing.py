"""Just enough of protobuf's framing to take tensors out of a message, and to put them into one.

protobuf itself would copy each tensor twice more in either direction. It still reads and writes
every other field.
"""

from typing import Any, Final

from google.protobuf.message import DecodeError
from msgspec import Struct
from tritonclient.grpc import service_pb2 as pb

from shoal.errors import ShoalError
from shoal.frontend.inference.codec.document import MAX_FIELDS
from shoal.frontend.inference.codec.request import Buffer

_SMALL_BYTES: Final = 16 << 10  # Below this, protobuf's copies cost less than avoiding them.
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES: Final = {1: 8, 5: 4}  # By wire type.
# The wire types that open and close a group. proto3 never writes one, but its parser skips them.
_GROUP_STEPS: Final = {3: 1, 4: -1}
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

    def release(self) -> None:
        """Drop the message once its tensors are in shared memory, so they are not kept twice."""
        self.message = None
        self.raw.clear()


def parse_request(data: bytes) -> InferRequest:
    """Parse a `ModelInferRequest`. Raises `DecodeError`, as protobuf's own parser does."""
    try:
        taken = _take_raw(memoryview(data)) if len(data) > _SMALL_BYTES else None
    except IndexError:
        raise DecodeError from None
    if taken is None:
        message = _parse(data)
        return InferRequest(message, message.raw_input_contents[:], len(data))
    rest, raw = taken
    return InferRequest(_parse(rest), raw, len(data))


def field_head(number: int, size_bytes: int) -> bytes:
    """Return the key and the length that precede a field's bytes. `number` must be under 16."""
    head = [number << 3 | _DELIMITED]
    while size_bytes > 0x7F:
        head.append(size_bytes & 0x7F | 0x80)
        size_bytes >>= 7
    head.append(size_bytes)
    return bytes(head)


def _take_raw(data: memoryview) -> tuple[bytes, list[Buffer]] | None:
    """Return the message without its raw tensors, and views of those tensors.

    Returns None for an unusual encoding, which only protobuf can accept or refuse.
    """
    rest: list[Buffer] = []
    raw: list[Buffer] = []
    end = depth = 0
    has_overlong_length = False
    for _ in range(MAX_FIELDS):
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
            raw.append(data[content:end])
        else:
            rest.append(data[start:end])
        if end == len(data):  # If it is past the end, the next read fails.
            return None if has_overlong_length else (b"".join(rest), raw)
    raise ShoalError(f"the request has more than {MAX_FIELDS} tensors and parameters")


def _read_varint(data: memoryview, position: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := data[position]) > 0x7F:
        value |= (byte & 0x7F) << shift
        position += 1
        shift += 7
        if shift > 63:
            raise DecodeError
    return (value | byte << shift) & _UINT64, position + 1

"""Reads the headers that begin a call."""

import base64
import binascii
import re
from collections.abc import Iterator
from itertools import chain
from typing import Final

from msgspec import Struct

from shoal.frontend.grpc.statuses import Status
from shoal.frontend.grpc.transport.http2 import Fields
from shoal.frontend.inference.uploads import MAX_HEAD_BYTES

ENCODINGS: Final = (b"gzip", b"deflate")  # In the order of preference.

_FIELD_OVERHEAD_BYTES: Final = 32  # HTTP/2 counts this for each field, besides its name and value.
_TIMEOUT: Final = re.compile(rb"(\d{1,18})([HMSmun])")
_UNITS_S: Final = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_NO_DEADLINE_S: Final = 365 * 24 * 3600  # Some clients write "never" as a very long time.
_NOT_METADATA: Final = frozenset(
    b":method :scheme :path :authority te content-type content-length "
    b"grpc-timeout grpc-encoding grpc-accept-encoding".split()
)


class CallHead(Struct, gc=False):
    """A call's headers. Iterating over it gives the client's metadata, as names and values."""

    fields: Fields
    path: bytes
    size_bytes: int
    timeout_s: float | None
    request_encoding: bytes | None  # How the requests that are marked as compressed were.
    accepted_encodings: bytes
    is_grpc: bool
    refusal: tuple[Status, str] | None = None  # Set if no method could serve the call.

    def __iter__(self) -> Iterator[tuple[bytes, bytes]]:
        for name, value in self.fields:
            if name not in _NOT_METADATA:
                yield name, _from_base64(value) if name.endswith(b"-bin") else value

    def response_encoding(self) -> bytes | None:
        """Return the compression to use if responses are compressed, if the client accepts any."""
        accepted = [name.strip() for name in self.accepted_encodings.split(b",")]
        return next((name for name in ENCODINGS if name in accepted), None)


def read_head(fields: Fields) -> CallHead:
    find = dict(fields).get
    timeout = find(b"grpc-timeout")
    head = CallHead(
        fields,
        find(b":path", b""),
        sum(map(len, chain(*fields))) + _FIELD_OVERHEAD_BYTES * len(fields),
        None if timeout is None else _read_timeout_s(timeout),
        find(b"grpc-encoding"),
        find(b"grpc-accept-encoding", b""),
        find(b":method") == b"POST" and find(b"content-type", b"").startswith(b"application/grpc"),
    )
    if not head.is_grpc:
        head.refusal = Status.INTERNAL, "this port serves only gRPC: a POST of application/grpc"
    elif head.size_bytes > MAX_HEAD_BYTES:
        text = f"the metadata takes {head.size_bytes} bytes, and the limit is {MAX_HEAD_BYTES}"
        head.refusal = Status.RESOURCE_EXHAUSTED, text
    return head


def _read_timeout_s(text: bytes) -> float | None:
    """As in gRPC's own servers, a malformed timeout is no deadline."""
    if (match := _TIMEOUT.fullmatch(text)) is None:
        return None
    timeout_s = int(match[1]) * _UNITS_S[match[2]]
    return timeout_s if timeout_s < _NO_DEADLINE_S else None


def _from_base64(value: bytes) -> bytes:
    try:
        return base64.b64decode(value + b"==")  # Clients may leave out the padding.
    except binascii.Error:
        return value


NO_HEAD: Final = read_head(())

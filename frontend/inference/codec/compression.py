"""Decompresses request bodies and compresses replies, with gzip or deflate."""

import zlib
from functools import lru_cache
from typing import Final

from shoal.errors import Code, ShoalError, quote
from shoal.frontend.statuses import HttpError

_WINDOW_BITS: Final = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_EITHER_HEADER: Final = 32 + zlib.MAX_WBITS  # Makes zlib detect gzip or deflate by itself.
_MAX_MEMBERS: Final = 64
_LEVEL: Final = 1  # Tensors compress little better at higher levels.


def is_compressed(content_encoding: str | None) -> bool:
    """Return whether a Content-Encoding means compression. Raises for an unsupported one."""
    encoding = (content_encoding or "").strip().lower()
    if encoding not in ("", "identity", *_WINDOW_BITS):
        message = f"Content-Encoding {quote(encoding)} is not supported; use gzip or deflate"
        raise ShoalError(message, Code.UNSUPPORTED)
    return encoding in _WINDOW_BITS


def decompress(data: bytes | memoryview, limit_bytes: int) -> bytes:
    """Decompress a body. It never allocates more than the limit, however well the data packs."""
    members: list[bytes] = []  # A gzip file may be several compressed members, end to end.
    room_bytes = limit_bytes
    while data or not members:
        if len(members) == _MAX_MEMBERS:
            raise ShoalError(f"the compressed body has more than {_MAX_MEMBERS} members")
        stream = zlib.decompressobj(_EITHER_HEADER)
        try:
            members.append(stream.decompress(data, room_bytes + 1))
        except zlib.error as error:
            raise ShoalError(f"the body cannot be decompressed: {error}") from None
        room_bytes -= len(members[-1])
        if room_bytes < 0:
            raise HttpError(
                413,
                f"the body decompresses to more than {limit_bytes} bytes (--http-max-input-size)",
            )
        if not stream.eof:
            raise ShoalError("the body cannot be decompressed: it is cut short")
        data = stream.unused_data
    return b"".join(members)


def compress(data: bytes, encoding: str, level: int = _LEVEL) -> bytes:
    return zlib.compress(data, level, _WINDOW_BITS[encoding])


@lru_cache(maxsize=64)
def choose_encoding(accept_encoding: str) -> str | None:
    """Return the supported encoding that the client prefers, or None to send a plain reply."""
    best, best_quality = None, 0.0
    for item in accept_encoding.lower().split(","):
        name, _, parameter = (part.strip() for part in item.partition(";"))
        try:
            quality = float(parameter.removeprefix("q=") or 1)
        except ValueError:
            continue
        if quality > best_quality and (name in _WINDOW_BITS or name == "identity"):
            best, best_quality = name, quality
    return None if best == "identity" else best

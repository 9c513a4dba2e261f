"""Length-prefixed frames on a Unix stream socket."""

import socket
import struct
from typing import Final

import msgspec

from shoal.ipc.messages import Frame

MAX_FRAME_BYTES: Final = 1 << 30  # Also the most that may wait for a peer that does not read.
_READ_BYTES: Final = 256 << 10
_LENGTH: Final = struct.Struct("<I")

_encode_into: Final = msgspec.msgpack.Encoder().encode_into
_decode: Final = msgspec.msgpack.Decoder(Frame).decode


class ChannelClosedError(Exception):
    """The peer has gone, or has broken the protocol."""


class Channel:
    """Works on a blocking socket or a non-blocking one."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self._scratch = memoryview(bytearray(_READ_BYTES))
        self._partial = bytearray()
        self._unsent = bytearray()

    def send(self, frame: Frame) -> bool:
        """Return whether all was written. If not, call `flush` when the socket is writable."""
        unsent = self._unsent
        start = len(unsent)
        _encode_into(frame, unsent, start + _LENGTH.size)
        if len(unsent) > MAX_FRAME_BYTES:
            raise ChannelClosedError(f"more than {MAX_FRAME_BYTES} bytes are unsent")
        _LENGTH.pack_into(unsent, start, len(unsent) - start - _LENGTH.size)
        return self.flush()

    def flush(self) -> bool:
        unsent = self._unsent
        try:
            while unsent:
                del unsent[: self.socket.send(unsent)]
        except BlockingIOError:
            return False
        except OSError as error:
            raise ChannelClosedError(str(error)) from error
        return True

    def receive(self) -> list[Frame] | None:
        """Read once, and return the frames that this completes. None if it would block."""
        try:
            count = self.socket.recv_into(self._scratch)
        except BlockingIOError:
            return None
        except OSError as error:
            raise ChannelClosedError(str(error)) from error
        if not count:
            raise ChannelClosedError("the connection was closed")
        partial = self._partial
        if partial:
            partial += self._scratch[:count]
            with memoryview(partial) as data:
                frames, used = _split(data)
            del partial[:used]
        else:  # The usual case: whole frames, decoded where they landed.
            frames, used = _split(self._scratch[:count])
            if used < count:
                partial += self._scratch[used:count]
        return frames


def _split(data: memoryview) -> tuple[list[Frame], int]:
    frames = []
    used, total = 0, len(data)
    while total - used >= _LENGTH.size:
        (size_bytes,) = _LENGTH.unpack_from(data, used)
        if size_bytes > MAX_FRAME_BYTES:
            raise ChannelClosedError(f"a frame declares {size_bytes} bytes")
        start = used + _LENGTH.size
        if start + size_bytes > total:
            break
        used = start + size_bytes
        try:
            frames.append(_decode(data[start:used]))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ChannelClosedError(f"a frame is malformed: {error}") from None
    return frames, used

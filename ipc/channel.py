"""Length-prefixed frames on a pair of pipes.

Pipes, because a round trip on them costs about 12 µs less than on a Unix socket, and a request
makes two.
"""

import io
import os
import struct
from typing import Final

import msgspec

from shoal.ipc.messages.frame import Frame

MAX_FRAME_BYTES: Final = 1 << 30  # Also the most that may wait for a peer that does not read.
_READ_BYTES: Final = 64 << 10  # What a pipe holds.
_LENGTH: Final = struct.Struct("<I")
_LENGTH_BYTES: Final = _LENGTH.size

_encode: Final = msgspec.msgpack.Encoder().encode
_decode: Final = msgspec.msgpack.Decoder(Frame).decode


class ChannelClosedError(Exception):
    """The peer has gone, or has broken the protocol."""


class Channel:
    """Owns its two descriptors, which may block or not."""

    def __init__(self, reading: int, writing: int) -> None:
        self.reading = reading
        self.writing = writing
        self._reader = io.FileIO(reading, "r")
        self._writer = io.FileIO(writing, "w")
        self._scratch = memoryview(bytearray(_READ_BYTES))
        self._partial = bytearray()
        self._needed_bytes = 0  # Before the partial frame is worth another look.
        self._unsent = bytearray()

    def send(self, frame: Frame) -> bool:
        """Return whether all was written. If not, call `flush` when `writing` is writable."""
        payload = _encode(frame)
        if len(payload) + len(self._unsent) > MAX_FRAME_BYTES:
            raise ChannelClosedError(f"more than {MAX_FRAME_BYTES} bytes are unsent")
        data = _LENGTH.pack(len(payload)) + payload
        if not self._unsent:
            try:
                sent_bytes = self._writer.write(data) or 0
            except OSError:
                sent_bytes = 0  # `flush` meets the same error, and knows what it means.
            if sent_bytes == len(data):
                return True
            data = data[sent_bytes:]
        self._unsent += data
        return self.flush()

    def flush(self) -> bool:
        unsent = self._unsent
        try:
            while unsent:
                sent_bytes: int | None = self._writer.write(unsent)
                if sent_bytes is None:
                    return False
                del unsent[:sent_bytes]
        except OSError as error:
            raise ChannelClosedError(str(error)) from error
        return True

    def receive(self) -> list[Frame] | None:
        """Read once, and return the frames that this completes. None if it would block."""
        try:
            total = self._reader.readinto(self._scratch)
        except OSError as error:
            raise ChannelClosedError(str(error)) from error
        if not total:
            if total is None:
                return None
            raise ChannelClosedError("the connection was closed")
        data = self._scratch  # Whole frames, the usual case, are decoded where they landed.
        if self._partial:
            self._partial += data[:total]
            if len(self._partial) < self._needed_bytes:
                return []
            data, self._partial = memoryview(self._partial), bytearray()
            total = len(data)
        frames = []
        start = 0
        while start < total:
            end = start + _LENGTH_BYTES
            if end <= total:
                end += _LENGTH.unpack_from(data, start)[0]
            if end > total:
                self._keep(data[start:total], end - start)
                break
            try:
                frames.append(_decode(data[start + _LENGTH_BYTES : end]))
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise ChannelClosedError(f"a frame is malformed: {error}") from None
            start = end
        return frames

    @property
    def unsent_bytes(self) -> int:
        return len(self._unsent)

    def unblock(self) -> None:
        os.set_blocking(self.reading, False)
        os.set_blocking(self.writing, False)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def _keep(self, beginning: memoryview, needed_bytes: int) -> None:
        if needed_bytes - _LENGTH_BYTES > MAX_FRAME_BYTES:
            raise ChannelClosedError(f"a frame declares {needed_bytes - _LENGTH_BYTES} bytes")
        self._partial += beginning
        self._needed_bytes = needed_bytes

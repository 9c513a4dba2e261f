"""Carries messages between the scheduler and a peer, as length-prefixed frames on two pipes.

It uses pipes because a round trip on them costs about 12 µs less than on a Unix socket, and every
request makes two round trips.
"""

import io
import os
import struct
from typing import Final

import msgspec

from shoal.ipc.messages.frame import Frame

MAX_FRAME_BYTES: Final = 1 << 30  # Also the most that may wait for a peer that does not read.
_READ_BYTES: Final = 64 << 10  # The capacity of a pipe.
_LENGTH: Final = struct.Struct("<I")
_LENGTH_BYTES: Final = _LENGTH.size

_encode: Final = msgspec.msgpack.Encoder().encode
_decode: Final = msgspec.msgpack.Decoder(Frame).decode


class ChannelClosedError(Exception):
    """The peer has gone, or has broken the protocol."""


class Channel:
    """One end of a connection. It owns its two descriptors, which may be blocking or not."""

    def __init__(self, reading: int, writing: int) -> None:
        self.reading = reading
        self.writing = writing
        self._reader = io.FileIO(reading, "r")
        self._writer = io.FileIO(writing, "w")
        self._scratch = memoryview(bytearray(_READ_BYTES))
        self._partial = bytearray()  # The start of a frame whose rest has not arrived.
        self._needed_bytes = 0  # How long `_partial` must be before decoding can go on.
        self._unsent = bytearray()

    def send(self, frame: Frame) -> bool:
        """Return whether it was all written. If not, call `flush` once `writing` is writable."""
        payload = _encode(frame)
        if self._unsent or len(payload) > _READ_BYTES:  # One write will not do, so copy it once.
            if len(payload) + len(self._unsent) > MAX_FRAME_BYTES:
                raise ChannelClosedError(f"more than {MAX_FRAME_BYTES} bytes are unsent")
            self._unsent += _LENGTH.pack(len(payload))
            self._unsent += payload
            return self.flush()
        data = _LENGTH.pack(len(payload)) + payload
        try:
            sent_bytes = self._writer.write(data) or 0
        except OSError:
            sent_bytes = 0  # `flush` will meet the same error, and report it.
        if sent_bytes == len(data):
            return True
        self._unsent += data[sent_bytes:]
        return self.flush()

    def flush(self) -> bool:
        """Write as much of what is unsent as the pipe takes. Return whether nothing is left."""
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
        """Read once, and return the frames that are now complete. None if reading would block."""
        try:
            total = self._reader.readinto(self._scratch)
        except OSError as error:
            raise ChannelClosedError(str(error)) from error
        if not total:
            if total is None:
                return None
            raise ChannelClosedError("the connection was closed")
        data = self._scratch  # Whole frames, the usual case, are decoded without a copy.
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
                self._keep_partial(data[start:total], end - start)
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

    def _keep_partial(self, beginning: memoryview, needed_bytes: int) -> None:
        if needed_bytes - _LENGTH_BYTES > MAX_FRAME_BYTES:
            raise ChannelClosedError(f"a frame declares {needed_bytes - _LENGTH_BYTES} bytes")
        self._partial += beginning
        self._needed_bytes = needed_bytes

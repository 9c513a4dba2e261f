"""Just enough HTTP/2 to hold a connection open, or to make calls faster than grpcio's client."""

import socket
import struct
from types import SimpleNamespace

from tests.support.server import HOST, LIMIT_S

DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
END_STREAM, END_HEADERS = 1, 4


def frame(kind, flags=0, stream=0, payload=b""):
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(SETTINGS)
ACKNOWLEDGEMENT = frame(SETTINGS, flags=1)
WIDE_WINDOW = frame(WINDOW_UPDATE, payload=(1 << 30).to_bytes(4))


def call_head(stream, path):
    fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "test"}
    fields |= {"content-type": "application/grpc", "te": "trailers"}
    block = "".join(f"\0{len(name):c}{name}{len(text):c}{text}" for name, text in fields.items())
    return frame(HEADERS, END_HEADERS, stream, block.encode())


def empty_call(stream, path):
    return call_head(stream, path) + frame(DATA, END_STREAM, stream, bytes(5))


def is_trailers(received):
    return received.kind == HEADERS and received.flags & END_STREAM


class Connection:
    """A raw HTTP/2 connection, which begins by sending the bytes `first`."""

    def __init__(self, port, first=b"", limit_s=LIMIT_S):
        self.socket = socket.create_connection((HOST, port), timeout=limit_s)
        self._file = self.socket.makefile("rb")
        self.socket.sendall(first)

    def frames(self):
        """Yield each frame that arrives, until the server closes the connection."""
        try:
            while head := self._file.read(9):
                kind, flags, stream = struct.unpack(">BBI", head[3:])
                self._file.read(int.from_bytes(head[:3]))
                yield SimpleNamespace(kind=kind, flags=flags, stream=stream)
        except ConnectionResetError:
            return

    def frames_until_ended(self, streams):
        """Yield frames until each of `streams` has ended, with trailers or a reset.

        Fail if the connection closes first.
        """
        unfinished = set(streams)
        for received in self.frames():
            yield received
            if received.kind == RST_STREAM or is_trailers(received):
                unfinished.discard(received.stream)
            if not unfinished:
                break
        assert not unfinished

    def close(self):
        self._file.close()
        self.socket.close()

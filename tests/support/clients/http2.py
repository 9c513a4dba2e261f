"""gRPC clients that can stall or misbehave, which grpcio's cannot.

A `Connection` sends raw frames. A `Client` has ngh2 keep to HTTP/2, and leaves the rest to a test.
"""

import select
import socket
import struct
import time
from contextlib import suppress
from types import SimpleNamespace
from urllib.parse import unquote

import grpc
import ngh2

from tests.support.server import HOST, LIMIT_S

DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
END_STREAM, END_HEADERS = 1, 4
_STATUSES = {str(code.value[0]): code.name for code in grpc.StatusCode}


def frame(kind, flags=0, stream=0, payload=b""):
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(SETTINGS)
ACKNOWLEDGEMENT = frame(SETTINGS, flags=1)
WIDE_WINDOW = frame(WINDOW_UPDATE, payload=(1 << 30).to_bytes(4))


def call_fields(path, metadata=None):
    fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "test"}
    fields |= {"content-type": "application/grpc", "te": "trailers", **(metadata or {})}
    return [(name.encode(), text.encode()) for name, text in fields.items()]


def head_block(path, metadata=None):
    """Return headers without compression. Each name and value must be under 127 bytes."""
    fields = call_fields(path, metadata)
    return b"".join(b"\0%c%s%c%s" % (len(name), name, len(text), text) for name, text in fields)


def call_head(stream, path, metadata=None):
    return frame(HEADERS, END_HEADERS, stream, head_block(path, metadata))


def prefix(size_bytes, flag=0):
    return struct.pack(">BI", flag, size_bytes)


def message(data, flag=0):
    return prefix(len(data), flag) + data


def messages_in(data):
    """Return the flag and the bytes of each whole message."""
    found, start = [], 0
    while (end := start + 5 + int.from_bytes(data[start + 1 : start + 5])) <= len(data):
        found.append((data[start], bytes(data[start + 5 : end])))
        start = end
    return found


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


class Call:
    """What a `Session` has received for one call."""

    def __init__(self, stream, reads):
        self.stream = stream
        self.reads = reads  # If not, the server gets no more window for its responses.
        self.fields = {}  # The headers and the trailers.
        self.data = bytearray()
        self.reset = None  # The name of the reset's code.
        self.closed = False

    @property
    def status(self):
        """The name of the gRPC status, or None if there is none yet."""
        return _STATUSES.get(self.fields.get("grpc-status"))

    @property
    def details(self):
        return unquote(self.fields["grpc-message"])

    @property
    def responses(self):
        return [data for _, data in messages_in(self.data)]


class Session:
    """A client's side of a connection, without I/O. Each stream's window is 64 KiB."""

    def __init__(self):
        self.calls = {}
        self.goaways = []
        self.greeted = False
        limits = {"max_send_header_block_length": 1 << 20, "max_outbound_ack": 1 << 20}
        configuration = ngh2.Configuration(auto_window_update=False, **limits)
        self.h2 = ngh2.Connection(ngh2.Role.CLIENT, configuration)
        self.h2.initiate_connection()
        self.h2.set_local_window_size(2**31 - 1)

    def start(self, path, *pieces, metadata=None, end=False, reads=True):
        """Begin a call, and queue these bytes for it."""
        stream = self.h2.send_request(call_fields(path, metadata))
        call = self.calls[stream] = Call(stream, reads)
        self.send(call, *pieces, end=end)
        return call

    def call(self, path, data=b"", **options):
        return self.start(path, message(data), end=True, **options)

    def send(self, call, *pieces, end=False):
        for piece in pieces:
            self.h2.send_data(call.stream, piece)
        if end:
            self.h2.end_stream(call.stream)

    def unsent_bytes(self):
        return self.h2.queued_body_size()

    def output(self):
        data = self.h2.data_to_send(256 << 10)
        self._note_events()
        return data

    def receive(self, data):
        with suppress(ngh2.ConnectionStateError):  # The session has ended.
            self.h2.receive_data(data)
        self._note_events()

    def _note_events(self):
        for event in self.h2.events():
            match event:
                case ngh2.ResponseReceived(stream, fields) | ngh2.TrailersReceived(stream, fields):
                    self.calls[stream].fields |= {k.decode(): v.decode() for k, v in fields}
                case ngh2.DataReceived(stream, data):
                    self.calls[stream].data += data
                    if self.calls[stream].reads:
                        with suppress(ngh2.ConnectionStateError):
                            self.h2.acknowledge_received_data(len(data), stream)
                case ngh2.StreamReset(stream, code) if stream in self.calls:
                    self.calls[stream].reset = ngh2.ErrorCode(code).name
                case ngh2.StreamClosed(stream) if stream in self.calls:
                    self.calls[stream].closed = True
                case ngh2.GoAwayReceived():
                    self.goaways.append(event)
                case ngh2.SettingsReceived():
                    self.greeted = True


class Client(Session):
    """A `Session` on a socket. Bytes move only during `run`."""

    def __init__(self, port):
        super().__init__()
        self.socket = socket.create_connection((HOST, port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.setblocking(False)
        self.lost = False  # Whether the server has closed the connection.
        self.unsent = b""
        run([self], lambda: self.greeted or self.lost)

    def exchange(self):
        """Send and receive what can be without waiting."""
        try:
            with suppress(BlockingIOError):
                self.unsent = self.unsent or self.output()
                self.unsent = self.unsent[self.socket.send(self.unsent) :] or self.output()
            with suppress(BlockingIOError):
                if data := self.socket.recv(256 << 10):
                    self.receive(data)
                self.lost = not data
            self.unsent = self.unsent or self.output()
        except ConnectionError:
            self.lost = True

    def close(self):
        self.socket.close()


def run(clients, condition):
    """Move the clients' bytes until `condition` holds."""
    deadline_s = time.monotonic() + LIMIT_S
    while not condition():
        assert time.monotonic() < deadline_s, "gave up waiting for the server"
        poll = select.poll()
        for client in clients:
            if not client.lost:
                client.exchange()
                poll.register(client.socket, select.POLLIN | select.POLLOUT * bool(client.unsent))
        poll.poll(10)

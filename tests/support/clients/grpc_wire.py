"""A gRPC connection in the test's own process, whose socket the test can block, cut and watch."""

import asyncio
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from shoal.frontend import buffers
from shoal.frontend.grpc.transport import call, connection, port, reader, unread, writer
from shoal.frontend.grpc.transport import http2 as adapter
from tests.support.clients import http2
from tests.support.server import LIMIT_S

_TIMED_MODULES = (adapter, buffers, call, connection, port, reader, unread, writer)
_IDLE_SOCKET = SimpleNamespace(getsockopt=lambda *_: b"", setsockopt=lambda *_: None)


@contextmanager
def stepping_clock():
    """Give the transport a clock that moves 20 µs whenever it is read, so that its turns replay.

    A test lets more time pass by adding to the clock's `now_s`.
    """
    clock = SimpleNamespace(now_s=1000.0)

    def read():
        clock.now_s += 20e-6
        return clock.now_s

    with ExitStack() as stack:
        for module in _TIMED_MODULES:
            stack.enter_context(patch.object(module, "monotonic", read))
        yield clock


class GrpcWire(http2.Session):
    """A connection's transport, which is as strict as uvloop's, and the client's end of it."""

    def __init__(self, grpc_port):
        super().__init__()
        self.inbound = b""  # What the server has yet to read. A test may add raw frames.
        self.outbound = bytearray()  # What the client has yet to read.
        self.mute = False  # If set, only raw frames are sent, and `outbound` keeps the answers.
        self.blocked = self.paused = self.ended = self.closed = False
        self.writes = 0
        self.connection = grpc_port.connect()
        self.connection.connection_made(self)

    def exchange(self, limit_bytes=None):
        """Make one read on each side, and return whether anything moved."""
        received = not self.mute and not self.blocked and bool(self.outbound)
        if received:
            self.receive(bytes(self.outbound))
            self.outbound.clear()
        if not self.mute and not self.inbound:
            self.inbound = self.output()
        if not self.inbound or self.paused or self.closed:
            return received
        buffer = self.connection.get_buffer(-1)
        size_bytes = min(len(buffer), len(self.inbound), limit_bytes or len(buffer))
        buffer[:size_bytes], self.inbound = self.inbound[:size_bytes], self.inbound[size_bytes:]
        self.connection.buffer_updated(size_bytes)
        return True

    def set_blocked(self, blocked):
        if blocked != self.blocked and not self.closed:
            self.blocked = blocked
            (self.connection.pause_writing if blocked else self.connection.resume_writing)()

    def check_time(self, now_s):
        if not self.closed:
            self.connection.check_time(now_s)

    def write(self, data):
        assert not self.ended
        self.outbound += data
        self.writes += 1

    def write_eof(self):
        self.ended = True

    def close(self):
        if not self.closed:
            self.closed = self.ended = True
            asyncio.get_running_loop().call_soon(self._lose)

    abort = close

    def is_closing(self):
        return self.closed

    def pause_reading(self):
        self.paused = True

    def resume_reading(self):
        self.paused = False

    def get_write_buffer_size(self):
        return 0

    def get_extra_info(self, name):
        return {"peername": ("127.0.0.1", 8001), "socket": _IDLE_SOCKET}.get(name)

    def _lose(self):
        self.connection.connection_lost(None)
        self.connection = None


async def settle(*wires):
    """Run until nothing has moved for a few turns of the loop, and no connection has work left."""
    quiet_turns, deadline_s = 0, time.monotonic() + LIMIT_S
    while quiet_turns < 5:
        assert time.monotonic() < deadline_s, "the connections never come to rest"
        moved = [wire.exchange() or _has_work(wire) for wire in wires]
        quiet_turns = 0 if any(moved) else quiet_turns + 1
        await asyncio.sleep(0)


def _has_work(wire):
    return wire.paused and not wire.blocked and not wire.closed


async def assert_holds_nothing(grpc_port):
    """Call it once every wire has been closed."""
    resources, deadline_s = grpc_port.resources, time.monotonic() + 5
    while grpc_port.connections or resources.open_calls or len(asyncio.all_tasks()) > 1:
        assert time.monotonic() < deadline_s, "a connection, a call or a task never ends"
        await asyncio.sleep(0)
    await asyncio.sleep(0)  # For the callbacks of the tasks that have just ended.
    admission, uploads = resources.admission, resources.uploads
    assert (admission.promised_bytes, admission.waiting_bytes) == (0, 0)
    assert (uploads.budget.used_bytes, uploads.arena_bytes) == (0, 0)
    assert (uploads.budget.accounts, grpc_port.behind) == (set(), set())

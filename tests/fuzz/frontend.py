"""A real application and real connections, with a fake scheduler and sockets."""

import asyncio
from itertools import count
from types import SimpleNamespace

from shoal.errors import Code, ShoalError
from shoal.frontend.http.app import Application
from shoal.frontend.http.worker.connection import HttpConnection
from shoal.frontend.scheduler_client.catalog import FrontendCatalog
from shoal.ipc.messages.catalog import CatalogUpdate, ModelEntry, VersionEntry
from shoal.ipc.messages.inference import Reply, TensorRef
from shoal.ipc.shm.arena import Arena, Segment
from tests.fuzz.models import ECHO


class EchoSession:
    """Answers in the loop's next turn, from a real arena, and only then frees the block."""

    def __init__(self):
        self.ids, self.catalog, self.receivers, self.submitted = count(1), FrontendCatalog(), {}, 0
        entry = ModelEntry((VersionEntry(1, 1, ECHO.spec),))
        self.catalog.update(CatalogUpdate(1, True, True, {"echo": entry}))
        self.arena = Arena(SimpleNamespace(create=self._new_segment))
        self.memory = SimpleNamespace(read=self._read)
        self._views = {}

    def expect_burst(self):
        """It has no frames to make larger."""

    def allocate(self, size_bytes):
        block = self.arena.allocate(size_bytes)
        self._views[block.id] = block.view
        return block

    def free(self, block):
        self._free(block.id)

    def submit(self, infer):
        self.submitted += 1
        asyncio.get_running_loop().call_soon(self._answer, infer)

    def expect(self, request, receiver):
        self.receivers[request] = receiver

    def cancel(self, request):
        self.receivers.pop(request, None)

    def send(self, message):
        pass

    async def ask(self, command):
        raise ShoalError("this scheduler takes no commands", Code.UNAVAILABLE)

    def _new_segment(self, size_bytes):
        return Segment(next(self.ids), memoryview(bytearray(size_bytes)))

    def _read(self, tensor):
        return self._views[tensor.block][tensor.offset : tensor.offset + tensor.size_bytes]

    def _free(self, block):
        del self._views[block]
        self.arena.free(block)

    def _answer(self, infer):
        outputs = [
            TensorRef(
                f"out_{one.name}", one.datatype, one.shape, one.block, one.offset, one.size_bytes
            )
            for one in infer.inputs
            if not infer.outputs or f"out_{one.name}" in infer.outputs
        ]
        if receiver := self.receivers.pop(infer.id, None):
            receiver.on_reply(Reply(infer.id, outputs, 1))
        for block in {one.block for one in infer.inputs}:
            self._free(block)


class FakeServer:
    clock_s = 0.0
    stopping = False

    def __init__(self, settings):
        self.app = Application(settings)
        self.session = self.app.link.current = EchoSession()

    def opened(self, connection):
        pass

    def closed(self, connection):
        pass

    def assert_holds_nothing(self):
        uploads = self.app.uploads
        assert uploads.arena_bytes == 0
        assert len(asyncio.all_tasks()) == 1  # No request is still inside the application.
        assert uploads.budget.used_bytes == 0
        assert (len(self.session.arena), self.session.receivers) == (0, {})


class Wire:
    """A connection's transport, which is as strict as uvloop's, and the client's end of it."""

    def __init__(self, server):
        self.written = b""
        self.closed = self.ended = self.paused = False
        self.connection = HttpConnection(server)
        self.connection.connection_made(self)

    def deliver(self, data):
        """One read. Returns what did not fit."""
        buffer = self.connection.get_buffer(-1)
        size_bytes = min(len(buffer), len(data))
        assert size_bytes, "a transport cannot read into an empty buffer"
        buffer[:size_bytes] = data[:size_bytes]
        self.connection.buffer_updated(size_bytes)
        return data[size_bytes:]

    def write(self, data):
        assert not self.ended
        self.written += data

    def writelines(self, parts):
        self.write(b"".join(parts))

    def write_eof(self):
        self.ended = True

    def close(self):
        self.closed = self.ended = True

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
        return None if name == "ssl_object" else ("127.0.0.1", 8000)

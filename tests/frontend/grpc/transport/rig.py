"""A real gRPC port in this process, with a few simple methods in place of Triton's."""

import asyncio
import gc
import inspect
import time
import weakref
from types import SimpleNamespace

from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.frontend.grpc.statuses import GrpcError
from shoal.frontend.grpc.transport.call import GrpcCall, framed
from shoal.frontend.grpc.transport.carrier import CallResources
from shoal.frontend.grpc.transport.port import GrpcPort
from shoal.frontend.inference.uploads import Upload, Uploads
from tests.support.clients.grpc_wire import GrpcWire, assert_holds_nothing, settle, stepping_clock
from tests.support.server import LIMIT_S

KIB, MIB = 1 << 10, 1 << 20


class SampleCall(GrpcCall):
    """A call of one of five methods.

    `/echo` and `/stream` repeat each request, and `/size` answers with its length. `/zeros` sends
    as many zeros as it is asked for. `/hold` never answers.
    """

    def on_message(self, message, compressed):
        data = bytes(message.view) if isinstance(message, Upload) else message
        match self.head.path:
            case b"/stream":
                self.send(framed(data))
            case b"/echo":
                self.respond(framed(data))
            case b"/size":
                self.respond(framed(b"%d" % len(data)))
            case b"/zeros":
                self.respond(framed(bytes(int(data))))

    def on_requests_ended(self):
        if self.requests_stream:
            self.finish()
        else:
            super().on_requests_ended()

    def on_stop(self):
        if self.requests_stream:
            self.finish()

    def awaited(self):
        return ("held",) if self.head.path == b"/hold" else ()


class Rig:
    def __init__(self, settings, clock):
        self.clock = clock
        self.refusals, self.begun, self.wires, self.objects = [], 0, [], weakref.WeakSet()
        link = SimpleNamespace(current=None, count_refusal=self.refusals.append)
        self.resources = CallResources(settings, Uploads(settings, self.refusals.append), link)
        self.budget, self.admission = self.resources.uploads.budget, self.resources.admission
        self.port = GrpcPort(self.resources, self._begin_call, settings.http_max_connections)

    async def connect(self):
        self.wires.append(wire := GrpcWire(self.port))
        self.objects.add(wire.connection)
        await settle(wire)
        return wire

    async def raw(self, first):
        """Connect a client that sends only the frames that the test gives it."""
        self.wires.append(wire := GrpcWire(self.port))
        wire.mute, wire.inbound = True, first
        await settle(wire)
        return wire

    async def settle(self):
        await settle(*self.wires)

    async def tick(self, after_s=0):
        """Let this much time pass, and then have each connection check its limits."""
        await self.settle()
        self.clock.now_s += after_s
        for wire in self.wires:
            wire.check_time(self.clock.now_s)
        await self.settle()

    async def run_until(self, condition):
        deadline_s = time.monotonic() + LIMIT_S
        await self.settle()
        while not condition():
            assert time.monotonic() < deadline_s, "gave up waiting"
            await asyncio.sleep(0.005)
            await self.settle()

    async def let_uploads_stall(self):
        for _ in range(2):  # The first check sees what has arrived since the last.
            self.admission.check_progress(2)
        await self.settle()

    def _begin_call(self, carrier, stream, head):
        self.begun += 1
        self.objects.add(call := SampleCall(carrier, stream, head))
        call.requests_stream = head.path == b"/stream"
        try:
            if head.refusal is not None:
                raise GrpcError(*head.refusal)
            call.start()
        except ShoalError as error:
            call.fail(error)
        return call


def with_rig(**settings):
    """Run an async test, whose first argument is a `Rig` with these settings.

    Afterwards every connection is cut. Nothing may then be charged, or be kept alive by a cycle.
    """

    def decorate(test):
        async def run(clock, arguments):
            escaped = []
            asyncio.get_running_loop().set_exception_handler(lambda _, one: escaped.append(one))
            rig = Rig(Settings(**settings), clock)
            await test(rig, **arguments)
            for wire in rig.wires:
                wire.close()
            await assert_holds_nothing(rig.port)
            await rig.settle()
            assert (escaped, list(rig.objects)) == ([], [])

        def run_test(caplog, **arguments):
            gc.disable()
            try:
                with stepping_clock() as clock:
                    asyncio.run(run(clock, arguments))
            finally:
                gc.enable()
            assert not caplog.records

        signature = inspect.signature(test)
        _, *others = signature.parameters.values()
        caplog = inspect.Parameter("caplog", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        run_test.__signature__ = signature.replace(parameters=[caplog, *others])
        return run_test

    return decorate

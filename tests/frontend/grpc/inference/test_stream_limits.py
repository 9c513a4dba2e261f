"""A stream's limits in bytes, and its draining, with a stand-in for the call and the scheduler."""

import asyncio
from types import SimpleNamespace

import pytest
from grpc import StatusCode

from shoal.config.model import ModelSpec
from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.frontend.buffers import BufferBudget
from shoal.frontend.grpc import stream as module
from shoal.frontend.grpc.connections import UnreadResponses
from shoal.frontend.grpc.framing import parse_request
from shoal.frontend.grpc.statuses import status_of
from shoal.frontend.inference.codec.reply import ReplyPlan
from shoal.frontend.inference.codec.request import OutputForm
from shoal.ipc.messages.inference import Reply, TensorRef
from tests.support.servers.grpc_models import gated


class Surroundings:
    """Plays the call's context, the session and the scheduler, with endless 1000-byte requests."""

    def __init__(self):
        self.callers, self.cancelled, self.written = [], [], []
        self.memory = SimpleNamespace(read=lambda tensor: bytes(tensor.size_bytes))
        self.budget = BufferBudget(Settings(max_buffered_bytes=100_000), lambda refusal: None)
        self.cancel = self.cancelled.append
        self.stream = module.InferStream(self, None, self, UnreadResponses(self.budget, None, self))
        self.running = asyncio.create_task(self.stream.run())

    def invocation_metadata(self):
        return ()

    async def read(self):
        return parse_request(gated("", 1000).SerializeToString())

    async def write(self, data):
        self.written.append(data)

    def begin(self, model, version, headers, decode, make_caller):
        plan = ReplyPlan(ModelSpec(model, "python", 0, (), ()), "", None, OutputForm())
        self.callers.append(make_caller(len(self.callers) + 1, self, plan))

    def answer(self, request, size_bytes=1):
        output = TensorRef("y", "UINT8", (size_bytes,), 0, 0, size_bytes)
        self.callers[request - 1].on_reply(Reply(request, [output], 1))

    async def settle(self):
        for _ in range(10):
            await asyncio.sleep(0)

    async def status(self):
        with pytest.raises(ShoalError) as raised:
            await asyncio.wait_for(self.running, 10)
        return status_of(raised.value)[0]


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(module, "MAX_HELD_BYTES", 3000)


def test_reading_pauses_until_bytes_are_answered_and_a_drain_answers_the_rest():
    async def scenario():
        world = Surroundings()
        await world.settle()
        assert len(world.callers) == 3
        world.answer(1)
        await world.settle()
        assert len(world.callers) == 4
        world.stream.drain()
        for request in (4, 3, 2):
            await world.settle()
            world.answer(request)
        assert await world.status() == StatusCode.UNAVAILABLE
        assert (len(world.callers), len(world.written), world.cancelled) == (4, 4, [])

    asyncio.run(scenario())


def test_too_great_a_backlog_ends_the_stream_and_cancels_its_requests():
    async def scenario():
        world = Surroundings()
        await world.settle()
        world.answer(2, 100_000)
        world.answer(3, 100_000)
        assert await world.status() == StatusCode.RESOURCE_EXHAUSTED
        assert (world.written, world.cancelled) == ([], [1])
        assert world.budget.used_bytes == 0

    asyncio.run(scenario())

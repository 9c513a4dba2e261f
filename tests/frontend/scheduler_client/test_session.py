"""When a frontend's requests leave for the scheduler, over a real channel."""

import asyncio
import socket
from types import SimpleNamespace

from shoal.frontend.scheduler_client.session import LOST, SchedulerSession
from shoal.ipc.memory_socket import accept_channel, offer_channel
from shoal.ipc.messages.frame import Frame
from shoal.ipc.messages.inference import SMALL_REQUEST_BYTES, Infer, Reply, TensorRef
from shoal.ipc.messages.memory import TrimArena

LIMIT_S = 30


class Rig:
    def __init__(self):
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            self.scheduler = offer_channel(theirs)
        self.session = SchedulerSession(ours, accept_channel(ours), lambda: None)
        self.replies = asyncio.Queue()

    def submit(self, size_bytes=1, on_reply=None):
        infer = Infer(next(self.session.ids), 1, 1, size_bytes, [])
        self.session.submit(infer)
        self.session.expect(infer.id, SimpleNamespace(on_reply=on_reply or self.replies.put_nowait))

    def sent(self):
        return [[one.id for one in frame.messages] for frame in self.scheduler.receive() or ()]


def run(scenario):
    async def main():
        rig = Rig()
        try:
            await asyncio.wait_for(scenario(rig), LIMIT_S)
        finally:
            rig.session.close("the test is over")
            rig.scheduler.close()

    asyncio.run(main())


def test_a_burst_is_sent_in_larger_frames_until_its_turn_ends():
    async def scenario(rig):
        rig.session.expect_burst()
        for _ in range(34):
            rig.submit()
        await asyncio.sleep(0)
        assert list(map(len, rig.sent())) == [1, 32, 1]
        for _ in range(17):
            rig.submit()
        assert list(map(len, rig.sent())) == [16]

    run(scenario)


def test_a_turn_sends_its_first_request_at_once_then_sixteen_at_a_time_and_then_the_rest():
    async def scenario(rig):
        for _ in range(36):
            rig.submit()
        assert rig.sent() == [[1], [*range(2, 18)], [*range(18, 34)]]
        await asyncio.sleep(0)
        assert rig.sent() == [[34, 35, 36]]

    run(scenario)


def test_a_large_request_leaves_at_once_behind_those_that_were_waiting():
    async def scenario(rig):
        for size_bytes in (1, SMALL_REQUEST_BYTES, SMALL_REQUEST_BYTES + 1):
            rig.submit(size_bytes)
        assert rig.sent() == [[1], [2, 3]]
        await asyncio.sleep(0)
        assert rig.sent() == []

    run(scenario)


def test_a_request_whose_early_send_finds_the_scheduler_gone_is_still_answered():
    async def scenario(rig):
        rig.scheduler.close()
        rig.submit()
        assert await rig.replies.get() == Reply(1, [], failure=LOST)

    run(scenario)


def test_a_request_that_is_sent_while_a_reply_is_being_read_does_not_acknowledge_that_reply():
    async def scenario(rig):
        def pipeline(reply):
            rig.submit()
            rig.replies.put_nowait(rig.scheduler.receive())

        rig.submit(on_reply=pipeline)
        assert rig.sent() == [[1]]
        rig.scheduler.send(Frame([Reply(1, [TensorRef("y", "UINT8", (1,), 7, 0, 1)])], []))
        (early,) = await rig.replies.get()
        rig.submit(SMALL_REQUEST_BYTES + 1)
        assert early.released == []
        assert [block for frame in rig.scheduler.receive() for block in frame.released] == [7]

    run(scenario)


def test_blocks_that_are_freed_beside_a_trim_are_free_before_it():
    async def scenario(rig):
        calls = asyncio.Queue()
        rig.session._arena = SimpleNamespace(free=calls.put_nowait, trim=calls.put_nowait)
        rig.scheduler.send(Frame([TrimArena(urgent=True)], [7]))
        assert [await calls.get(), await calls.get(), calls.qsize()] == [7, True, 0]

    run(scenario)


def test_the_trace_observer_hears_of_each_cancelled_request_once():
    async def scenario(rig):
        cancelled = []
        rig.session.set_trace_observer(SimpleNamespace(on_cancel=cancelled.append))
        rig.submit()
        for request in (1, 1, 2):  # There is no request 2.
            rig.session.cancel(request)
        assert cancelled == [1]

    run(scenario)

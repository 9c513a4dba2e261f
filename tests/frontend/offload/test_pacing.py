"""Work that is spread over turns of the event loop."""

import asyncio
import random
import tracemalloc

import pytest

from shoal.frontend.offload import pacing
from shoal.frontend.offload.pacing import REST_TURNS, SLICE_BYTES, TURN_S, BytesBuilder, Pacer


@pytest.fixture
def clock(monkeypatch):
    """The pacer's time, which moves only when a test adds to the list."""
    steps_s = []
    monkeypatch.setattr(pacing, "monotonic", lambda: sum(steps_s))
    return steps_s


def test_work_beyond_a_turns_time_waits_in_order_while_other_callbacks_run(clock):
    async def main():
        pacer, events = Pacer(), []

        async def work(number):
            await pacer.wait()
            clock.append(0.6 * TURN_S)
            events.append(number)
            asyncio.get_running_loop().call_soon(events.append, "other")

        await asyncio.gather(*map(work, range(5)))
        return events

    assert asyncio.run(main()) == [0, 1, "other", "other", 2, "other", 3, "other", 4, "other"]


@pytest.mark.parametrize(("piece_s", "turns"), [(TURN_S / 2, REST_TURNS), (TURN_S / 100, 0)])
def test_some_turns_are_left_to_others_after_slow_work_but_not_after_quick(clock, piece_s, turns):
    async def main():
        pacer, refusals = Pacer(), 0
        assert pacer.has_time()
        clock.append(piece_s)
        await asyncio.sleep(0)
        while not pacer.has_time():
            refusals += 1
            await asyncio.sleep(0)
        return refusals

    assert asyncio.run(main()) == turns


@pytest.mark.parametrize("sizes", [[], [3, 0, 4], [SLICE_BYTES + 1], [1, 3 * SLICE_BYTES, 0, 5]])
def test_a_paced_join_is_a_join(sizes):
    parts = [memoryview(random.Random(size).randbytes(size)) for size in sizes]
    joined = asyncio.run(Pacer().join(parts))
    assert (type(joined), joined) == (bytes, b"".join(parts))


def test_building_bytes_makes_no_second_copy():
    size_bytes = 40 << 20
    tracemalloc.start()
    try:
        builder = BytesBuilder(size_bytes)
        builder.view[-1] = 7
        built = builder.finish()
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (len(built), built[-1]) == (size_bytes, 7)
    assert peak_bytes < 1.1 * size_bytes

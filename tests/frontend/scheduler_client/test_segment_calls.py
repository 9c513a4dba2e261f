"""A frontend neither maps nor frees a huge segment in one piece."""

import asyncio
import os

import psutil

from shoal.frontend.scheduler_client.segment_calls import FrontendMemory
from shoal.ipc.messages.inference import TensorRef
from shoal.ipc.shm.blocks import MAX_SHARED_SEGMENT_BYTES, OFFSET_BITS, PAGE_BYTES
from tests.support.segments import SegmentKeeper

HUGE_BYTES = 2 * MAX_SHARED_SEGMENT_BYTES + PAGE_BYTES


def run(scenario):
    async def main():
        keeper = SegmentKeeper()
        try:
            await scenario(keeper, keeper.connect(lambda sock: FrontendMemory(sock, lambda: None)))
        finally:
            keeper.disconnect()
            for descriptor in keeper.descriptors.values():
                os.close(descriptor)

    asyncio.run(main())


def test_a_huge_segment_loses_its_pages_over_several_turns():
    async def scenario(keeper, memory):
        segment = memory.create(HUGE_BYTES)
        memory.retire(segment)
        left_bytes = []
        for _ in range(3):
            left_bytes.append(os.fstat(keeper.descriptors[segment.id]).st_blocks * 512)
            await asyncio.sleep(0)
        assert left_bytes == [HUGE_BYTES - MAX_SHARED_SEGMENT_BYTES, PAGE_BYTES, 0]

    run(scenario)


def test_a_huge_output_is_mapped_only_as_it_is_read():
    async def scenario(keeper, memory):
        segment = keeper.connect().create(HUGE_BYTES)
        segment.view[-1] = 7
        before_bytes = psutil.Process().memory_info().shared
        output = TensorRef("y", "UINT8", (HUGE_BYTES,), segment.id << OFFSET_BITS, 0, HUGE_BYTES)
        assert memory.read(output)[-1] == 7
        assert psutil.Process().memory_info().shared - before_bytes < HUGE_BYTES // 4

    run(scenario)

"""The allocator, over segments of private memory."""

import mmap
import random
from itertools import count, pairwise, permutations

import pytest

from shoal.errors import Code
from shoal.ipc.shm import arena as arena_module
from shoal.ipc.shm.arena import Arena, MemoryFullError, Segment
from shoal.ipc.shm.blocks import (
    ALIGNMENT_BYTES,
    MAX_SHARED_SEGMENT_BYTES,
    MIN_SEGMENT_BYTES,
    OFFSET_BITS,
    OFFSET_MASK,
    OVERSIZED_BYTES,
    PAGE_BYTES,
)

MIB = 1 << 20


class Source:
    def __init__(self, budget_bytes=1 << 40):
        self.budget_bytes = budget_bytes
        self.segments = {}
        self._ids = count(1)

    @property
    def sizes(self):
        return [len(segment.view) for segment in self.segments.values()]

    def create(self, size_bytes):
        assert size_bytes % PAGE_BYTES == 0
        if sum(self.sizes) + size_bytes > self.budget_bytes:
            raise MemoryFullError("full")
        segment = Segment(next(self._ids), memoryview(mmap.mmap(-1, size_bytes)))
        self.segments[segment.id] = segment
        return segment

    def retire(self, segment):
        del self.segments[segment.id]


def assert_sound(blocks, source):
    """Every block lies aligned, inside a segment that exists, and apart from the others."""
    for block in blocks:
        start = block.id & OFFSET_MASK
        segment = source.segments[block.id >> OFFSET_BITS]
        assert start % ALIGNMENT_BYTES == 0
        assert start + len(block.view) <= len(segment.view)
        if block.view:
            block.view[-1] = mark = (block.view[-1] + 1) % 256
            assert segment.view[start + len(block.view) - 1] == mark
    for low, high in pairwise(sorted(blocks, key=lambda block: block.id)):
        assert low.id + max(len(low.view), 1) <= high.id


@pytest.mark.parametrize("seed", range(30))
def test_blocks_never_overlap_and_all_memory_comes_back(seed):
    rng = random.Random(seed)
    source = Source(rng.choice([MIB // 4, 4 * MIB, 64 * MIB]))
    arena, blocks = Arena(source), []
    largest_bits = rng.choice([10, 16, 25])
    for _ in range(400):
        action = rng.random()
        if action < 0.55:
            size_bytes = rng.getrandbits(rng.randint(0, largest_bits))
            try:
                blocks.append(arena.allocate(size_bytes))
                assert len(blocks[-1].view) == size_bytes
            except MemoryFullError:
                needed_bytes = max(size_bytes + PAGE_BYTES, MIN_SEGMENT_BYTES)
                assert sum(source.sizes) + needed_bytes > source.budget_bytes
        elif action < 0.95 and blocks:
            arena.free(blocks.pop(rng.randrange(len(blocks))).id)
        else:
            arena.trim(urgent=rng.random() < 0.5)
        assert len(arena) == len(blocks)
        assert_sound(blocks, source)
    for block in blocks:
        arena.free(block.id)
    arena.trim(urgent=True)
    assert source.sizes in ([], [MIN_SEGMENT_BYTES])


@pytest.mark.parametrize("order", list(permutations(range(4))))
def test_neighbours_coalesce_in_whatever_order_they_are_freed(order):
    arena = Arena(Source(MIN_SEGMENT_BYTES))
    blocks = [arena.allocate(MIN_SEGMENT_BYTES // 4) for _ in range(4)]
    for index in order:
        with pytest.raises(MemoryFullError):
            arena.allocate(MIN_SEGMENT_BYTES)
        arena.free(blocks[index].id)
    assert arena.allocate(MIN_SEGMENT_BYTES).id == blocks[0].id


def test_the_lowest_hole_that_fits_is_used():
    arena = Arena(Source())
    small, _, large, _ = map(arena.allocate, (64, 64, 256, 64))
    arena.free(small.id)
    arena.free(large.id)
    assert [arena.allocate(size).id for size in (65, 1, 128)] == [
        large.id,
        small.id,
        large.id + 128,
    ]


def test_freed_blocks_of_the_usual_size_are_each_handed_out_again_once():
    source = Source()
    arena = Arena(source)
    kept, *freed = (arena.allocate(100) for _ in range(5))
    for block in freed:
        arena.free(block.id)
    assert len(arena) == 1
    again = [arena.allocate(100) for _ in range(5)]
    assert {block.id for block in freed} < {block.id for block in again}
    assert_sound([kept, *again], source)


@pytest.mark.parametrize("size_bytes", [0, 1, 100, PAGE_BYTES])
def test_spares_make_way_for_another_size_and_for_a_trim(size_bytes):
    source = Source()
    arena = Arena(source)

    def fill_and_free():
        count = 3 * MIN_SEGMENT_BYTES // max(size_bytes, ALIGNMENT_BYTES)
        for block in [arena.allocate(size_bytes) for _ in range(count)]:
            arena.free(block.id)

    fill_and_free()
    whole = arena.allocate(MIN_SEGMENT_BYTES)
    assert whole.id == 1 << OFFSET_BITS
    arena.free(whole.id)
    fill_and_free()
    arena.trim(urgent=True)
    assert source.sizes == [MIN_SEGMENT_BYTES]


@pytest.mark.parametrize("seed", range(5))
def test_runs_of_one_size_never_overlap_what_is_left_of_earlier_runs(seed):
    rng, source = random.Random(seed), Source()
    arena, blocks = Arena(source), []
    for _ in range(60):
        size_bytes = rng.choice([0, 60, 64, 65, PAGE_BYTES, PAGE_BYTES + 1])
        for _ in range(20):
            if rng.random() < 0.55 or not blocks:
                blocks.append(arena.allocate(size_bytes))
                assert len(blocks[-1].view) == size_bytes
            else:
                arena.free(blocks.pop(rng.randrange(len(blocks))).id)
        if rng.random() < 0.2:
            arena.trim(urgent=True)
        assert len(arena) == len(blocks)
        assert_sound(blocks, source)


def riddled(arena, holes):
    """Leave that many small holes, and return the blocks between them."""
    blocks = [arena.allocate(ALIGNMENT_BYTES) for _ in range(2 * holes)]
    for block in blocks[::2]:
        arena.free(block.id)
    return blocks[1::2]


def test_among_many_holes_the_smallest_that_fits_is_used():
    arena = Arena(Source())
    riddled(arena, 100)
    large, _, small, _ = map(arena.allocate, (512, 128, 256, 128))
    arena.free(large.id)
    arena.free(small.id)
    assert [arena.allocate(size).id for size in (256, 512)] == [small.id, large.id]


@pytest.mark.parametrize("seed", range(5))
def test_kept_blocks_of_mixed_sizes_waste_little_and_all_memory_comes_back(seed):
    rng, source = random.Random(seed), Source()
    arena = Arena(source)
    blocks = riddled(arena, 400)
    for _ in range(8000):
        blocks.append(arena.allocate(rng.randint(1, 2048)))
        if len(blocks) > 1600:  # About 1.6 MiB.
            arena.free(blocks.pop(rng.randrange(len(blocks))).id)
    assert_sound(blocks, source)
    assert sum(source.sizes) == 2 * MIB
    for block in blocks:
        arena.free(block.id)
    assert arena.allocate(MIB).id & OFFSET_MASK == 0
    assert sum(source.sizes) == 2 * MIB


def test_an_arena_starts_small_and_doubles_up_to_a_limit():
    source = Source()
    arena = Arena(source)
    for _ in range(48 * MIB // 16384):
        arena.allocate(16384)
    doubling = [MIN_SEGMENT_BYTES << times for times in range(8)]
    assert source.sizes == [MIN_SEGMENT_BYTES, *doubling, *[MAX_SHARED_SEGMENT_BYTES] * 2]


def test_an_oversized_block_has_a_segment_to_itself_which_only_its_like_reuse():
    source = Source()
    arena = Arena(source)
    first = arena.allocate(20 * MIB + 1)
    assert source.sizes == [20 * MIB + PAGE_BYTES]
    arena.free(first.id)
    assert arena.allocate(1).id != first.id
    assert arena.allocate(OVERSIZED_BYTES + 1).id != first.id
    assert arena.allocate(12 * MIB).id == first.id


def test_a_block_may_be_larger_than_an_offset_can_say():
    arena = Arena(Source())
    block = arena.allocate(OFFSET_MASK + MIB)
    assert len(block.view) == OFFSET_MASK + MIB
    arena.free(block.id)
    assert len(arena) == 0


def test_blocks_just_over_a_round_size_leave_little_of_their_segments_unused():
    source = Source()
    arena = Arena(source)
    for _ in range(12):
        arena.allocate(4 * MIB + 100)
    assert sum(source.sizes) < 49 * MIB


def test_a_trim_returns_segments_that_were_idle_since_the_last_and_keeps_a_small_first_one():
    source = Source()
    arena = Arena(source)
    small, idle, _ = map(arena.allocate, (1, MIB, 5 * MIB))
    arena.free(small.id)
    arena.free(idle.id)
    arena.trim(urgent=False)
    assert source.sizes == [MIN_SEGMENT_BYTES, 4 * MIB, 16 * MIB]
    arena.trim(urgent=False)
    assert source.sizes == [MIN_SEGMENT_BYTES, 16 * MIB]


def test_near_the_budget_an_arena_returns_what_is_empty_and_asks_only_for_what_it_needs():
    source = Source(6 * MIB)
    arena = Arena(source)
    arena.free(arena.allocate(MIB).id)
    arena.allocate(5 * MIB)
    assert source.sizes == [5 * MIB]


def test_a_full_arena_refuses_as_unavailable_and_recovers():
    arena = Arena(Source(MIN_SEGMENT_BYTES))
    block = arena.allocate(MIN_SEGMENT_BYTES)
    with pytest.raises(MemoryFullError) as refusal:
        arena.allocate(1)
    assert refusal.value.code is Code.UNAVAILABLE
    arena.free(block.id)
    assert arena.allocate(1).id == block.id


def test_the_number_of_segments_is_bounded(monkeypatch):
    monkeypatch.setattr(arena_module, "MAX_SEGMENTS", 2)
    arena = Arena(Source())
    arena.allocate(9 * MIB)
    arena.allocate(9 * MIB)
    with pytest.raises(MemoryFullError, match="2 segments are in use"):
        arena.allocate(1)


def test_freeing_a_block_twice_is_a_crash():
    arena = Arena(Source())
    block = arena.allocate(1)
    arena.free(block.id)
    with pytest.raises(KeyError):
        arena.free(block.id)

"""The response cache's storage. `gates/caching.py` makes the keys and decides what to store.

An entry is a reply whose outputs stay where their worker wrote them, under a hold. When the cache
is full, the entry that was used longest ago is evicted.

A segment cannot be returned while even one entry lies in it. So when the aim is to free shared
memory, all the entries of a segment are evicted together.
"""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Final

import msgspec
from msgspec import Struct

from shoal.ipc.messages.inference import Reply
from shoal.ipc.messages.workers import HashSettings
from shoal.ipc.reports.models import CacheUsage
from shoal.ipc.shm.blocks import OFFSET_BITS
from shoal.ipc.shm.pieces import parts_of
from shoal.scheduler.core.events import Peer
from shoal.scheduler.core.limits import Limits
from shoal.scheduler.core.memory.ledger import Ledger
from shoal.scheduler.core.memory.segments import Segments
from shoal.scheduler.core.outbox import Outbox

# An entry is charged these amounts on top of its tensors: for itself, for each tensor or piece, and
# for each parameter. They are about what the scheduler's own records take, so that a cache of tiny
# responses is bounded too.
ENTRY_BYTES: Final = 768
PART_BYTES: Final = 512
PARAMETER_BYTES: Final = 160

_ANY_MODEL: Final = ""  # In `ResponseCache._dependents`, this name stands for every model.


# The garbage collector need not track entries: eviction breaks the cycle with the section.
class _CacheEntry(Struct, eq=False, gc=False):
    section: "CacheSection"
    key: bytes
    reply: Reply
    size_bytes: int


class CacheSection:
    """The entries of one generation, or of an ensemble with one choice of its steps' generations.

    Sections have separate keys, but share the cache's budget. The cache maintains their `entries`.
    """

    def __init__(self, cache: "ResponseCache", model: str) -> None:
        self.model = model
        self.entries: dict[bytes, _CacheEntry] = {}
        # Counts the calls of `clear`. The reply to a request that arrived before the latest may be
        # stale, and must not be stored.
        self.epoch = 0
        self._cache = cache

    def get(self, key: bytes, with_digests: bool) -> Reply | None:
        """Look up a reply. With `with_digests`, one whose outputs were not hashed is a miss."""
        entry = self.entries.get(key)
        if entry is None or (with_digests and not all(one.digest for one in entry.reply.outputs)):
            self._cache.count_miss()
            return None
        self._cache.count_hit(entry)
        return entry.reply

    def put(self, key: bytes, reply: Reply) -> None:
        self._cache.add(_CacheEntry(self, key, reply, _size_bytes(reply)))

    def close(self) -> None:
        self._cache.close_section(self)

    def clear(self) -> None:
        self.epoch += 1
        self._cache.evict(list(self.entries.values()))


class ResponseCache:
    """Keeps the entries of all sections within one budget, and drops those that are stale."""

    def __init__(self, limits: Limits, segments: Segments, ledger: Ledger, outbox: Outbox) -> None:
        self.budget_bytes = limits.cache_bytes
        self.used_bytes = self.hits = self.misses = 0
        self._evictions = 0
        self._records = segments.records
        self._secret = limits.cache_secret
        self._ledger = ledger
        self._outbox = outbox
        self._entries: OrderedDict[_CacheEntry, None] = OrderedDict()  # Least recently used first.
        self._by_segment: dict[int, dict[_CacheEntry, None]] = {}  # The entries in each segment.
        self._newest_segment = 0
        self._sections: dict[CacheSection, None] = {}
        # For each model, the models whose responses depend on it, through a step or a call.
        self._dependents: dict[str, set[str]] = {}
        # The models whose requests need digests of their inputs.
        self._hashed: frozenset[str] = frozenset()
        self._workers: dict[Peer, None] = {}

    def usage(self) -> CacheUsage | None:
        if not self.budget_bytes:
            return None
        counts = len(self._entries), self.hits, self.misses, self._evictions
        return CacheUsage(self.budget_bytes, self.used_bytes, *counts)

    def open_section(self, model: str) -> CacheSection:
        section = CacheSection(self, model)
        self._sections[section] = None
        return section

    def close_section(self, section: CacheSection) -> None:
        section.clear()
        del self._sections[section]

    def add(self, entry: _CacheEntry) -> None:
        """Store an entry, evicting others to make room, unless it cannot be kept."""
        segments = _segments_of(entry)
        # The output of an ensemble's early step may have outlived its worker: see `peer_exited`.
        orphaned = any(self._records[segment].owner is None for segment in segments)
        if orphaned or entry.size_bytes > self.budget_bytes:
            return
        self._ledger.hold(entry.reply.outputs)
        if earlier := entry.section.entries.get(entry.key):
            self.evict([earlier])
        if segments and max(segments) > self._newest_segment:
            self._newest_segment = max(segments)
            self._limit_spread()
        while self.used_bytes + entry.size_bytes > self.budget_bytes:
            self._evict_for_room([next(iter(self._entries))])
        for segment in segments:
            self._by_segment.setdefault(segment, {})[entry] = None
        self._entries[entry] = None
        entry.section.entries[entry.key] = entry
        self.used_bytes += entry.size_bytes

    def count_hit(self, entry: _CacheEntry) -> None:
        self.hits += 1
        self._entries.move_to_end(entry)

    def count_miss(self) -> None:
        self.misses += 1

    def evict(self, entries: Iterable[_CacheEntry]) -> None:
        for entry in entries:
            del self._entries[entry], entry.section.entries[entry.key]
            self.used_bytes -= entry.size_bytes
            for segment in _segments_of(entry):
                del self._by_segment[segment][entry]
                if not self._by_segment[segment]:
                    del self._by_segment[segment]
            self._ledger.release(entry.reply.outputs)

    def free_segments(self) -> None:
        """Shared memory is full, and requests come first. Give up half of the cache's segments."""
        self._empty_segments(list(self._by_segment), self._total_bytes(self._by_segment) // 2)

    def note_use(self, user: str, used: str) -> None:
        """Record that the model `user` has the model `used` as a step, or has called it."""
        if self.budget_bytes:
            self._dependents.setdefault(used, set()).add(user)

    def note_refused_call(self, user: str) -> None:
        """A call from `user` was refused, so loading any model might change its responses."""
        self.note_use(user, _ANY_MODEL)

    def invalidate(self, model: str) -> None:
        """Drop the model's responses, and those of every model that depends on it."""
        stale = [model, _ANY_MODEL]
        for name in stale:  # The list grows during the loop, to take in indirect dependents.
            stale += self._dependents.get(name, set()).difference(stale)
        for section in self._sections:
            if section.model in stale:
                section.clear()

    def worker_started(self, peer: Peer) -> None:
        """Tell a new worker how to hash tensors, and for which models."""
        if self.budget_bytes:
            self._workers[peer] = None
            self._outbox.send(peer, HashSettings(self._secret, self._hashed))

    def peer_exited(self, peer: Peer, segments: set[int]) -> None:
        """Evict the entries in an exited peer's segments, whose free space nobody can use now."""
        self._workers.pop(peer, None)
        for segment in sorted(segments):
            self.evict(list(self._by_segment.get(segment, ())))

    def set_hashed(self, model: str, hashed: bool) -> None:
        """Tell the workers whether the inputs of their calls to this model need digests."""
        if hashed != (model in self._hashed):
            self._hashed ^= {model}
            for peer in self._workers:
                self._outbox.send(peer, HashSettings(self._secret, self._hashed))

    def _limit_spread(self) -> None:
        """Keep the segments that have entries within twice the cache's budget.

        Otherwise, when traffic moved to other workers, a few popular entries would keep all of the
        earlier workers' segments open. Each worker's newest segment is not counted, since it may
        still be filling.
        """
        newest = {self._records[segment].owner: segment for segment in sorted(self._by_segment)}
        older = [one for one in self._by_segment if newest[self._records[one].owner] != one]
        self._empty_segments(older, 2 * self.budget_bytes)

    def _empty_segments(self, segments: list[int], kept_bytes: int) -> None:
        """Empty the most sparsely used of these segments, until the rest fit in `kept_bytes`."""
        excess_bytes = self._total_bytes(segments) - kept_bytes
        if excess_bytes <= 0:
            return
        sizes = {segment: self._records[segment].size_bytes for segment in segments}

        def density(segment: int) -> float:
            return sum([entry.size_bytes for entry in self._by_segment[segment]]) / sizes[segment]

        for segment in sorted(segments, key=density):
            self._evict_for_room(list(self._by_segment.get(segment, ())))
            excess_bytes -= sizes[segment]
            if excess_bytes <= 0:
                return

    def _total_bytes(self, segments: Iterable[int]) -> int:
        return sum([self._records[segment].size_bytes for segment in segments])

    def _evict_for_room(self, entries: list[_CacheEntry]) -> None:
        """Evict entries for lack of room. Only these count as evictions in the metrics."""
        self._evictions += len(entries)
        self.evict(entries)


def _size_bytes(reply: Reply) -> int:
    """What a reply is charged: the whole of each block that it holds, and its records."""
    parts = list(parts_of(reply.outputs))
    blocks = {part.block: max(part.block_bytes, part.size_bytes) for part in parts}
    size_bytes = ENTRY_BYTES + PART_BYTES * len(parts) + sum(blocks.values())
    if parameters := reply.parameters:
        size_bytes += PARAMETER_BYTES * len(parameters) + len(msgspec.msgpack.encode(parameters))
    return size_bytes


def _segments_of(entry: _CacheEntry) -> set[int]:
    return {part.block >> OFFSET_BITS for part in parts_of(entry.reply.outputs)}

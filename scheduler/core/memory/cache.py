"""The response cache: holds on outputs, where their workers wrote them, in order of last use.

A segment cannot be returned while one entry lies in it. So when memory itself is wanted, entries go
by whole segments.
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

# About what the scheduler's own records take, so that a cache of tiny responses is bounded too.
ENTRY_BYTES: Final = 768
PART_BYTES: Final = 512
PARAMETER_BYTES: Final = 160

_ANY_MODEL: Final = ""


class _CacheEntry(Struct, eq=False, gc=False):  # Eviction breaks its cycle with the shelf.
    section: "CacheSection"
    key: bytes
    reply: Reply
    size_bytes: int


class CacheSection:
    """The entries of one generation, or of one binding of an ensemble."""

    def __init__(self, cache: "ResponseCache", model: str) -> None:
        self.model = model
        self.entries: dict[bytes, _CacheEntry] = {}
        self.epoch = 0  # The response to a request that came in an earlier one is not kept.
        self._cache = cache

    def get(self, key: bytes, with_digests: bool) -> Reply | None:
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
    def __init__(self, limits: Limits, segments: Segments, ledger: Ledger, outbox: Outbox) -> None:
        self.budget_bytes = limits.cache_bytes
        self.used_bytes = self.hits = self.misses = 0
        self._evictions = 0
        self._records = segments.records
        self._secret = limits.cache_secret
        self._ledger = ledger
        self._outbox = outbox
        self._entries: OrderedDict[_CacheEntry, None] = OrderedDict()
        self._residents: dict[int, dict[_CacheEntry, None]] = {}  # By segment.
        self._newest_segment = 0
        self._sections: dict[CacheSection, None] = {}
        self._users: dict[str, set[str]] = {}  # The models whose answers depend on each.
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
        segments = _segments_of(entry)
        # A part that was made earlier may have outlived its worker: see `peer_exited`.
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
            self._displace([next(iter(self._entries))])
        for segment in segments:
            self._residents.setdefault(segment, {})[entry] = None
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
                del self._residents[segment][entry]
                if not self._residents[segment]:
                    del self._residents[segment]
            self._ledger.release(entry.reply.outputs)

    def make_way(self) -> None:
        """Shared memory is full, and requests come first: leave half of its segments."""
        self._vacate(list(self._residents), self._total_bytes(self._residents) // 2)

    def note_use(self, user: str, used: str) -> None:
        """One model has another as a step, or has called it."""
        if self.budget_bytes:
            self._users.setdefault(used, set()).add(user)

    def note_refusal(self, user: str) -> None:
        """A call of its was turned away, which the load of any model might change."""
        self.note_use(user, _ANY_MODEL)

    def invalidate(self, model: str) -> None:
        """Forget its answers, and all that were made from them."""
        stale = [model, _ANY_MODEL]
        for name in stale:  # Grows as it goes.
            stale += self._users.get(name, set()).difference(stale)
        for section in self._sections:
            if section.model in stale:
                section.clear()

    def worker_started(self, peer: Peer) -> None:
        if self.budget_bytes:
            self._workers[peer] = None
            self._outbox.send(peer, HashSettings(self._secret, self._hashed))

    def peer_exited(self, peer: Peer, segments: set[int]) -> None:
        """Nobody can use the rest of its segments, so no entry may keep one open."""
        self._workers.pop(peer, None)
        for segment in sorted(segments):
            self.evict(list(self._residents.get(segment, ())))

    def set_hashed(self, model: str, hashed: bool) -> None:
        """Tell the workers whether the inputs of their calls to it need digests."""
        if hashed != (model in self._hashed):
            self._hashed ^= {model}
            for peer in self._workers:
                self._outbox.send(peer, HashSettings(self._secret, self._hashed))

    def _limit_spread(self) -> None:
        """When traffic moves to other workers, a few entries in use would keep each arena whole.

        Each worker's newest segment is left out, since it may be yet to fill.
        """
        newest = {self._records[segment].owner: segment for segment in sorted(self._residents)}
        older = [one for one in self._residents if newest[self._records[one].owner] != one]
        self._vacate(older, 2 * self.budget_bytes)

    def _vacate(self, segments: list[int], kept_bytes: int) -> None:
        """Leave the sparsest, until the rest come to `kept_bytes` at most."""
        excess_bytes = self._total_bytes(segments) - kept_bytes
        if excess_bytes <= 0:
            return
        sizes = {segment: self._records[segment].size_bytes for segment in segments}

        def density(segment: int) -> float:
            return sum([entry.size_bytes for entry in self._residents[segment]]) / sizes[segment]

        for segment in sorted(segments, key=density):
            self._displace(list(self._residents.get(segment, ())))
            if (excess_bytes := excess_bytes - sizes[segment]) <= 0:
                return

    def _total_bytes(self, segments: Iterable[int]) -> int:
        return sum([self._records[segment].size_bytes for segment in segments])

    def _displace(self, entries: list[_CacheEntry]) -> None:
        self._evictions += len(entries)
        self.evict(entries)


def _size_bytes(reply: Reply) -> int:
    parts = list(parts_of(reply.outputs))
    blocks = {part.block: max(part.block_bytes, part.size_bytes) for part in parts}
    size_bytes = ENTRY_BYTES + PART_BYTES * len(parts) + sum(blocks.values())
    if parameters := reply.parameters:
        size_bytes += PARAMETER_BYTES * len(parameters) + len(msgspec.msgpack.encode(parameters))
    return size_bytes


def _segments_of(entry: _CacheEntry) -> set[int]:
    return {part.block >> OFFSET_BITS for part in parts_of(entry.reply.outputs)}

"""Jobs in the order in which they are to run."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain
from typing import Protocol

from shoal.scheduler.core.requests.job import Job


class JobLine(Protocol):
    """The part of `OrderedDict` that queues use. Without ranks, it serves as it is."""

    def __setitem__(self, job: Job, nothing: None, /) -> None: ...

    def __delitem__(self, job: Job, /) -> None: ...

    def __iter__(self) -> Iterator[Job]: ...

    def __reversed__(self) -> Iterator[Job]: ...

    def __len__(self) -> int: ...


class RankedLine:
    """The lowest rank first, and each rank in order of arrival."""

    def __init__(self) -> None:
        self._by_rank: dict[int, OrderedDict[Job, None]] = {}
        self._ranks: list[int] = []  # Ascending. A model may have 2**64 levels, so only those used.
        self._length = 0

    def __setitem__(self, job: Job, nothing: None, /) -> None:
        peers = self._by_rank.get(job.rank)
        if peers is None:
            peers = self._by_rank[job.rank] = OrderedDict()
            insort(self._ranks, job.rank)
        peers[job] = None
        self._length += 1

    def __delitem__(self, job: Job, /) -> None:
        peers = self._by_rank[job.rank]
        del peers[job]
        self._length -= 1
        if not peers:
            del self._by_rank[job.rank], self._ranks[bisect_left(self._ranks, job.rank)]

    def __iter__(self) -> Iterator[Job]:
        return chain.from_iterable(map(self._by_rank.__getitem__, self._ranks))

    def __len__(self) -> int:
        return self._length

    def __reversed__(self) -> Iterator[Job]:
        return chain.from_iterable(reversed(self._by_rank[rank]) for rank in reversed(self._ranks))

"""Ordered sets of jobs, in which a `BatchQueue` keeps them in the order that they are to run."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain
from typing import Protocol

from shoal.scheduler.core.requests.job import Job


class JobLine(Protocol):
    """An ordered set of jobs. `line[job] = None` adds one, and `del line[job]` removes it.

    The interface is that of a dictionary so that a plain `OrderedDict`, which is written in C, can
    serve a model without priorities. `RankedLine` is the other implementation.
    """

    def __setitem__(self, job: Job, nothing: None, /) -> None: ...

    def __delitem__(self, job: Job, /) -> None: ...

    def __iter__(self) -> Iterator[Job]: ...

    def __reversed__(self) -> Iterator[Job]: ...

    def __len__(self) -> int: ...


class RankedLine:
    """A `JobLine` with the lowest rank first, and each rank first in, first out."""

    def __init__(self) -> None:
        self._by_rank: dict[int, OrderedDict[Job, None]] = {}
        # The ranks that have jobs, in ascending order. A list with a place for every rank would
        # not do, because a model may declare 2**64 priority levels.
        self._ranks: list[int] = []
        self._length = 0

    def __setitem__(self, job: Job, nothing: None, /) -> None:
        same_rank = self._by_rank.get(job.rank)
        if same_rank is None:
            same_rank = self._by_rank[job.rank] = OrderedDict()
            insort(self._ranks, job.rank)
        same_rank[job] = None
        self._length += 1

    def __delitem__(self, job: Job, /) -> None:
        same_rank = self._by_rank[job.rank]
        del same_rank[job]
        self._length -= 1
        if not same_rank:
            del self._by_rank[job.rank], self._ranks[bisect_left(self._ranks, job.rank)]

    def __iter__(self) -> Iterator[Job]:
        return chain.from_iterable(map(self._by_rank.__getitem__, self._ranks))

    def __len__(self) -> int:
        return self._length

    def __reversed__(self) -> Iterator[Job]:
        return chain.from_iterable(reversed(self._by_rank[rank]) for rank in reversed(self._ranks))

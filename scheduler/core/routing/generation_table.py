"""Finds a generation by the id that frontends put in their requests."""

from itertools import count

from shoal.scheduler.core.requests.job import JobSink
from shoal.scheduler.core.routing.generation import Generation


class GenerationTable:
    def __init__(self) -> None:
        self.by_id: dict[int, Generation] = {}  # All that exist, loaded or not.
        self.sinks: dict[int, JobSink] = {}  # Where to submit jobs, for those that have loaded.
        self._ids = count(1)
        self._former_ids: dict[Generation, list[int]] = {}

    def next_id(self) -> int:
        return next(self._ids)

    def add(self, generation: Generation) -> None:
        self.by_id[generation.id] = generation

    def open(self, generation: Generation, sink: JobSink) -> None:
        self.sinks[generation.id] = sink

    def renumber(self, generation: Generation) -> int:
        """Return a new id for it. The old one takes no more requests, but finds those in flight."""
        new_id = self.next_id()
        self._former_ids.setdefault(generation, []).append(generation.id)
        self.sinks[new_id] = self.sinks.pop(generation.id)
        self.by_id[new_id] = generation
        return new_id

    def remove(self, generation: Generation) -> None:
        self.sinks.pop(generation.id, None)
        for number in (generation.id, *self._former_ids.pop(generation, ())):
            del self.by_id[number]

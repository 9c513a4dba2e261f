"""Finds a generation by the id that frontends put in their requests."""

from itertools import count

from shoal.scheduler.core.requests.job import JobSink
from shoal.scheduler.core.routing.generation import Generation


class GenerationTable:
    """Gives out the ids of generations. Each generation adds, opens and removes itself."""

    def __init__(self) -> None:
        self.by_id: dict[int, Generation] = {}  # Every generation, loaded or not.
        # Where to submit jobs for each generation that has loaded, by its id.
        self.sinks: dict[int, JobSink] = {}
        self._ids = count(1)
        self._former_ids: dict[Generation, list[int]] = {}

    def next_id(self) -> int:
        return next(self._ids)

    def add(self, generation: Generation) -> None:
        self.by_id[generation.id] = generation

    def open(self, generation: Generation, sink: JobSink) -> None:
        """Begin to accept requests for a generation that has loaded."""
        self.sinks[generation.id] = sink

    def renumber(self, generation: Generation) -> int:
        """Return a new id for a generation.

        Requests that name the old id are refused from now on. That id stays in `by_id`, because the
        requests that are in flight still carry it.
        """
        new_id = self.next_id()
        self._former_ids.setdefault(generation, []).append(generation.id)
        self.sinks[new_id] = self.sinks.pop(generation.id)
        self.by_id[new_id] = generation
        return new_id

    def remove(self, generation: Generation) -> None:
        self.sinks.pop(generation.id, None)
        for number in (generation.id, *self._former_ids.pop(generation, ())):
            del self.by_id[number]

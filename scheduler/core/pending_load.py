"""The first half of a load: get every worker of the new state running beside the old."""

from collections.abc import Callable

from shoal.config.model import ModelSource
from shoal.config.traffic import default_shares
from shoal.scheduler.core.dispatcher import Dispatcher
from shoal.scheduler.core.generation import Generation
from shoal.scheduler.core.instance import Instance
from shoal.scheduler.core.pool import Pool


class PendingLoad:
    def __init__(self, source: ModelSource, serving: dict[int, Generation]) -> None:
        self.source = source
        self.kept = {
            version: generation
            for version, generation in serving.items()
            if generation.source.fingerprints[version] == source.fingerprints.get(version)
            and not generation.unavailable_reason
            and not generation.paused
        }
        self.replaced = [old for version, old in serving.items() if version not in self.kept]
        self.fresh: dict[int, Generation] = {}
        self.crews: dict[Generation, list[Instance]] = {}
        self.settled = False  # Whether the fresh generations have been made ready for requests.
        self._added: list[Instance] = []  # To generations that are kept.

    @property
    def needs_generations(self) -> bool:
        return len(self.kept) < len(self.source.fingerprints)

    @property
    def stops_first(self) -> bool:
        return self.source.options.stop_first and self.needs_generations

    @property
    def started(self) -> bool:
        return bool(self.crews)

    @property
    def loaded(self) -> bool:
        return self.started and all(
            generation.prepared and all(instance.has_loaded for instance in crew)
            for generation, crew in self.crews.items()
        )

    @property
    def generations(self) -> dict[int, Generation]:
        """What the model will serve, by version."""
        return {generation.version: generation for generation in self.crews}

    def default_shares(self) -> dict[Generation, int]:
        return default_shares(self.generations, self.source.options.traffic)

    def dispatchers(self) -> list[Dispatcher]:
        return [
            one.dispatcher for one in self.fresh.values() if isinstance(one, Pool) and one.prepared
        ]

    def start(self, create: Callable[[ModelSource, int], Generation]) -> None:
        for version in sorted(self.source.fingerprints):
            generation = self.kept.get(version)
            if generation is None:
                generation = self.fresh[version] = create(self.source, version)
            before = list(generation.instances)
            crew = self.crews[generation] = generation.staff(self.source)
            if version in self.kept:
                self._added += [instance for instance in crew if instance not in before]

    def failure(self) -> tuple[int, str] | None:
        """The first version that could not be loaded, and why."""
        for generation, crew in self.crews.items():
            if generation.objection:
                return generation.version, generation.objection
            for instance in crew:
                if not instance.viable:
                    return generation.version, instance.last_loss
        return None

    def retire_added(self) -> None:
        for instance in self._added:
            instance.retire()

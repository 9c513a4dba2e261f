"""The first half of a load: get every worker of the new state running beside the old."""

from collections.abc import Callable

from shoal.config.model import ModelSource, Override
from shoal.ipc.reports import Outcome
from shoal.scheduler.core.generation import Generation
from shoal.scheduler.core.instance import Instance

Report = Callable[[Outcome], None]


class Rollout:
    def __init__(
        self, source: ModelSource, override: Override | None, serving: dict[int, Generation]
    ) -> None:
        self.source = source
        self.override = override
        self.reports: list[Report] = []
        self.kept = {
            version: generation
            for version, generation in serving.items()
            if generation.source.fingerprints[version] == source.fingerprints.get(version)
            and not generation.trouble
            and not generation.paused
        }
        self.replaced = [old for version, old in serving.items() if version not in self.kept]
        self.fresh: dict[int, Generation] = {}
        self.crews: dict[Generation, list[Instance]] = {}
        self._added: list[Instance] = []  # To generations that are kept.

    @property
    def stops_first(self) -> bool:
        return self.source.options.stop_first and len(self.kept) < len(self.source.fingerprints)

    @property
    def started(self) -> bool:
        return bool(self.crews)

    @property
    def loaded(self) -> bool:
        return self.started and all(
            generation.prepared and all(instance.has_loaded for instance in crew)
            for generation, crew in self.crews.items()
        )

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

    def undo(self) -> None:
        for instance in self._added:
            instance.retire()
        for generation in self.fresh.values():
            generation.abort("it was not loaded")

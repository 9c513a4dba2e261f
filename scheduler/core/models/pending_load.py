"""The first half of a load: get every worker of the new state running beside the old."""

from collections.abc import Callable

from shoal.config.model import ModelSource
from shoal.config.traffic import default_shares
from shoal.scheduler.core.instances.instance import Instance
from shoal.scheduler.core.pools.pool import WorkerPool
from shoal.scheduler.core.routing.generation import Generation


class PendingLoad:
    def __init__(self, source: ModelSource, serving: dict[int, Generation]) -> None:
        self.source = source
        self.kept = {
            version: generation
            for version, generation in serving.items()
            if generation.source.fingerprints[version] == source.fingerprints.get(version)
            and not generation.unavailable_reason
            and not (isinstance(generation, WorkerPool) and generation.paused)
        }
        self.replaced = [old for version, old in serving.items() if version not in self.kept]
        self.fresh: dict[int, Generation] = {}
        self.instances: dict[Generation, list[Instance]] = {}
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
        return bool(self.instances)

    @property
    def loaded(self) -> bool:
        return self.started and all(
            generation.has_spec
            and all(instance.restarts.restart_on_failure for instance in instances)
            for generation, instances in self.instances.items()
        )

    @property
    def generations(self) -> dict[int, Generation]:
        """What the model will serve, by version."""
        return {generation.version: generation for generation in self.instances}

    def default_shares(self) -> dict[Generation, int]:
        return default_shares(self.generations, self.source.options.traffic)

    def start(self, create: Callable[[ModelSource, int], Generation]) -> None:
        for version in sorted(self.source.fingerprints):
            generation = self.kept.get(version)
            if generation is None:
                generation = self.fresh[version] = create(self.source, version)
            self.instances[generation] = []
            if isinstance(generation, WorkerPool):
                before = list(generation.instances)
                wanted = self.instances[generation] = generation.start_missing(self.source)
                if version in self.kept:
                    self._added += [instance for instance in wanted if instance not in before]

    def failure(self) -> tuple[int, str] | None:
        """The first version that could not be loaded, and why."""
        for generation, instances in self.instances.items():
            if generation.load_error:
                return generation.version, generation.load_error
            for instance in instances:
                if instance.restarts.first_load_failed:
                    return generation.version, str(instance.restarts.last_error)
        return None

    def settle(self) -> None:
        self.settled = True
        for generation in self.fresh.values():
            generation.finish_loading(self.source)

    def commit(self) -> None:
        """Give every generation the new settings, and retire the instances that are not wanted."""
        for generation, instances in self.instances.items():
            generation.update(self.source)
            if isinstance(generation, WorkerPool):
                generation.keep_only(instances)

    def retire_added(self) -> None:
        for instance in self._added:
            instance.retire()

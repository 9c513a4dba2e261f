"""The first half of a load: getting the workers of a new source running beside the old ones."""

from collections.abc import Callable

from shoal.config.model import ModelSource
from shoal.config.traffic import default_shares
from shoal.scheduler.core.instances.instance import Instance
from shoal.scheduler.core.pools.pool import WorkerPool
from shoal.scheduler.core.routing.generation import Generation


class PendingLoad:
    """The generations and instances that a model will have if its switch commits.

    A version whose fingerprint has not changed keeps its generation, and only gains or loses
    instances. Every other version gets a new generation. Nothing that serves is changed or retired
    before `commit`, so a load that fails leaves the model as it was.
    """

    def __init__(self, source: ModelSource, serving: dict[int, Generation]) -> None:
        self.source = source
        # The serving generations that go on serving after the load, by version.
        self.kept_generations = {
            version: generation
            for version, generation in serving.items()
            if _can_keep(generation, source)
        }
        self.replaced_generations = [
            old for version, old in serving.items() if version not in self.kept_generations
        ]
        self.new_generations: dict[int, Generation] = {}  # By version. `start` makes them.
        self.ready_for_requests = False  # Whether `finish_loading` has been called.
        # Every kept or new generation, with the instances that `source` asks it to have.
        self._wanted_instances: dict[Generation, list[Instance]] = {}
        self._added_instances: list[Instance] = []  # The ones started for kept generations.

    @property
    def needs_generations(self) -> bool:
        """Whether any version needs a new generation, and not only other settings or instances."""
        return len(self.kept_generations) < len(self.source.fingerprints)

    @property
    def stops_first(self) -> bool:
        """Whether the old workers must exit before the new ones start."""
        return self.source.options.stop_first and self.needs_generations

    @property
    def started(self) -> bool:
        return bool(self._wanted_instances)

    @property
    def loaded(self) -> bool:
        """Whether every generation has its spec, and every instance has loaded at least once."""
        # An instance's `restart_on_failure` turns on when its first worker has loaded.
        return self.started and all(
            generation.has_spec
            and all(instance.restarts.restart_on_failure for instance in instances)
            for generation, instances in self._wanted_instances.items()
        )

    @property
    def generations(self) -> dict[int, Generation]:
        """The generations that the model will serve, by version."""
        return {generation.version: generation for generation in self._wanted_instances}

    def default_shares(self) -> dict[Generation, int]:
        """Return the weights by which the generations will share requests that name no version."""
        return default_shares(self.generations, self.source.options.traffic)

    def start(self, create: Callable[[ModelSource, int], Generation]) -> None:
        """Create the new generations, and start every instance that is not running yet."""
        for version in sorted(self.source.fingerprints):
            generation = self.kept_generations.get(version)
            if generation is None:
                generation = self.new_generations[version] = create(self.source, version)
            self._wanted_instances[generation] = []
            if isinstance(generation, WorkerPool):
                before = list(generation.instances)
                wanted = self._wanted_instances[generation] = generation.start_missing(self.source)
                if version in self.kept_generations:
                    self._added_instances += [
                        instance for instance in wanted if instance not in before
                    ]

    def failure(self) -> tuple[int, str] | None:
        """Return the first version that could not be loaded and the reason, if there is one."""
        for generation, instances in self._wanted_instances.items():
            if generation.load_error:
                return generation.version, generation.load_error
            for instance in instances:
                if instance.restarts.first_load_failed:
                    return generation.version, str(instance.restarts.last_error)
        return None

    def finish_loading(self) -> None:
        """Make the new generations ready for requests. A rollout sends some before `commit`."""
        self.ready_for_requests = True
        for generation in self.new_generations.values():
            generation.finish_loading(self.source)

    def commit(self) -> None:
        """Give every generation the new settings, and retire the instances that are not wanted."""
        for generation, instances in self._wanted_instances.items():
            generation.update(self.source)
            if isinstance(generation, WorkerPool):
                generation.keep_only(instances)

    def retire_added_instances(self) -> None:
        """Take back what `start` did to the kept generations, because the load is given up."""
        for instance in self._added_instances:
            instance.retire()


def _can_keep(generation: Generation, source: ModelSource) -> bool:
    """Whether a serving generation runs the files that `source` has for its version, and works."""
    version = generation.version
    if generation.source.fingerprints[version] != source.fingerprints.get(version):
        return False
    paused = isinstance(generation, WorkerPool) and generation.paused
    return not (generation.unavailable_reason or paused)

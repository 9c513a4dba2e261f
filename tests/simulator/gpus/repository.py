"""The repository of `policies`, with most models on GPUs, and many with batches sent ahead."""

from msgspec.structs import replace

from shoal.config.model import PlacementRequest, SliceChoice
from shoal.config.scheduling import Batching, QueuePolicy
from tests.simulator.gpus.machine import PROFILE
from tests.simulator.pipelines.repository import Kind
from tests.simulator.policies import repository

_PLACES = (  # Each is a placement request, and its instance group's `gpus`.
    (PlacementRequest("CPU"), []),
    *[(PlacementRequest("GPU"), [])] * 2,
    (PlacementRequest("GPU"), [0]),
    (PlacementRequest("GPU"), [1]),
    (PlacementRequest("GPU", (SliceChoice(PROFILE, 1),)), []),
    (PlacementRequest("MODEL"), [0, 1]),
)


class ModelFolder(repository.ModelFolder):
    def __init__(self, name, kind, random, *rest):
        super().__init__(name, kind, random, *rest)
        repeatable = kind is Kind.PLAIN and random.random() < 0.5
        self._spec = replace(self._spec, repeatable=repeatable)
        self._options["send_ahead"] = None if repeatable else random.random() < 0.8
        self._options["retry"] = random.random() < 0.7
        self.move()

    def read(self):
        found = super().read()
        resources = [
            {"name": one.name, "count": one.count, "global": one.is_global}
            for one in self.claim.resources
        ]
        group = {
            "name": self.name,
            "count": len(found.instances)
            if self._gpus or self._placement_request.kind == "CPU"
            else 1,
            "gpus": self._gpus,
            "passive": False,
            "host_policy": "",
            "rate_limiter": {"resources": resources, "priority": self.claim.priority},
        }
        config = found.config | {"instance_group": [group]}
        return replace(found, config=config, placement_requests=(self._placement_request,))

    def move(self):
        self._placement_request, self._gpus = self._random.choice(_PLACES)

    EDITS = (*repository.ModelFolder.EDITS, *(move,) * 2)

    def _batching(self):
        """Mostly choose plain batching, since most policies keep batches from being sent ahead."""
        if self._random.random() < 0.3:
            return super()._batching()
        policy = self._policy(may_delay=False)
        return Batching(
            self._random.choice([(2,), (3,)]),
            preserve_ordering=self._random.random() < 0.3,
            policy=QueuePolicy(policy.max_size, policy.timeout_ns),
        )


class SequenceFolder(repository.SequenceFolder, ModelFolder):
    pass


class Repository(repository.Repository):
    model_kind = ModelFolder
    sequence_kind = SequenceFolder

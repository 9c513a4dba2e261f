"""A repository whose models and ensembles each draw a mixture of scheduling policies.

Settings that refuse requests are drawn only when limits are tight.
"""

from msgspec.structs import replace

from shoal.config.scheduling import (
    Batching,
    Padding,
    QueuePolicy,
    RateLimitResource,
    ResourceClaim,
    Sequences,
    StateSpec,
)
from shoal.config.sections.parameters import SPLIT_OVERSIZED
from tests.simulator.pipelines import repository
from tests.simulator.pipelines.repository import Kind, random_steps
from tests.support.core.sources import MS, SECOND

STATE = StateSpec("s", "next_s", "UINT8", (-1,), (1,))
_CLAIMS = (
    (),
    (RateLimitResource("cores", 1),),
    (RateLimitResource("cores", 2),),
    (RateLimitResource("licence", 1, is_global=True),),
    (RateLimitResource("cores", 1), RateLimitResource("licence", 2, is_global=True)),
)


class EditHistory:
    """A mixin for folders that remembers their edits, so that stale answers can be recognised."""

    superseded = frozenset()  # The fingerprints that it once had.
    edited = False

    def rewrite(self):
        """Change the files of every version."""
        self.edited = True
        for version in self.versions:
            self._write(version)

    def _write(self, version, defect=""):
        if version in self.versions:
            self.superseded |= {self.versions[version]}
        super()._write(version, defect)


class ModelFolder(EditHistory, repository.ModelFolder):
    has_slots = False

    def __init__(self, name, kind, random, faults, callee=None):
        super().__init__(name, kind, random, 60 * SECOND if faults.harmless else 2 * SECOND)
        choice = random.choice
        self.callee = callee
        self.needs_sequences = False  # Whether its requests must belong to sequences.
        self.claim = ResourceClaim(choice(_CLAIMS), choice([1, 1, 3]))
        self.splits = not self.decoupled and random.random() < 0.5
        self._tight = faults.tight_limits
        self._options = {
            "idle_unload_ns": choice([0, 0, 0, 20 * MS, 300 * MS]),
            "latency_target_ns": choice([0, 3 * MS, 20 * MS]) if self._tight else 0,
            "sequence_drain_ns": choice([0, 10 * MS]) if self._tight else 600 * SECOND,
            # None for a third of them.
            "retry": None if self._tight and self.claim.priority > 1 else True,
        }
        self._max_rows = choice([3, 8]) if self.splits else 8
        self._draw_policies()

    @property
    def spec(self):
        return self._spec

    @property
    def cached(self):
        return self._spec.cached

    def read(self):
        found = super().read()
        return replace(
            found,
            instances=tuple(replace(one, claim=self.claim) for one in found.instances),
            options=replace(found.options, **self._options),
        )

    def change_policies(self):
        self._draw_policies()
        self.rewrite()

    EDITS = (*repository.ModelFolder.EDITS, *(change_policies,) * 2)

    def _draw_policies(self):
        choice = self._random.choice
        batching = choice([None, *[self._batching()] * 5])
        padding = Padding(1, {"x": 0, "w": 0}, bounds=choice([(), (40, 100)]))
        self._spec = replace(
            self._spec,
            max_batch_size=self._max_rows,
            batching=batching,
            padding=choice([None, padding]) if batching else None,
            splits_oversized=self.splits,
            cached=not self.decoupled and choice([False, True]),
        )

    def _batching(self):
        choice = self._random.choice
        sizes = choice([(self._max_rows,), (2, self._max_rows), (3,)])
        batching = Batching(sizes, choice([0, MS, 10 * MS]))
        match choice(["plain", "ordered", "ranked", "ranked"]):
            case "ordered":
                return replace(batching, preserve_ordering=True, policy=self._policy(False))
            case "ranked":
                policies = {level: self._policy() for level in (1, 3) if choice([False, True])}
                batching = replace(batching, levels=3, default_level=2, level_policies=policies)
        return replace(batching, policy=self._policy())

    def _policy(self, may_delay=True):
        choice = self._random.choice
        max_size, override = choice([0, 3]) if self._tight else 0, choice([False, True])
        if may_delay and self._random.random() < 0.3:
            return QueuePolicy(max_size, choice([0, MS, 5 * MS]), override, delays=True)
        # A timeout would refuse the request that wakes a model.
        timed = self._tight and not self._options["idle_unload_ns"]
        return QueuePolicy(max_size, choice([0, 15 * MS]) if timed else 0, override)


class SequenceFolder(ModelFolder):
    """A model with `sequence_batching`."""

    has_slots = True

    def __init__(self, name, kind, random, faults):
        super().__init__(name, kind, random, faults)
        self.needs_sequences = kind is not Kind.RESCHEDULING
        self.splits = False

    def _draw_policies(self):
        choice = self._random.choice
        direct, stateful = choice([False, True]), choice([False, True, True])
        idle_ns = choice([20 * MS, 500 * MS]) if self._tight else 500 * MS
        ordered = not direct and choice([False, True])
        self._spec = replace(
            self._spec,
            batching=Batching(choice([(1,), (2,)]), choice([0, 5 * MS]), preserve_ordering=ordered),
            sequences=Sequences(direct, choice([1, 2, 4]), idle_ns, states=(STATE,) * stateful),
        )


class EnsembleFolder(EditHistory, repository.EnsembleFolder):
    callee = None
    has_slots = False

    def __init__(self, name, random, faults, earlier):
        super().__init__(name, random, earlier)
        while not _keeps_sequences_whole(steps := [earlier[one.model] for one in self.steps]):
            self.steps = random_steps(random, list(earlier))
        self.decoupled = any(one.decoupled for one in steps)
        self.needs_sequences = any(one.needs_sequences for one in steps)
        self.cached = random.random() < 0.5
        self.splits = not (self.decoupled or self.needs_sequences) and random.random() < 0.5
        self._target_ns = random.choice([0, 20 * MS]) if faults.tight_limits else 0
        # With a limit, sequences that wait for a slot would keep out those that have one.
        if self.needs_sequences:
            self._max_inflight = 0

    def read(self):
        found = super().read()
        config = found.config | {
            "response_cache": {"enable": self.cached},
            "parameters": {SPLIT_OVERSIZED: {"string_value": str(self.splits).lower()}},
        }
        options = replace(found.options, latency_target_ns=self._target_ns)
        return replace(found, config=config, options=options)


def _keeps_sequences_whole(steps):
    """Whether each request of a client's sequence leads to at most one of a model's sequence."""
    others = [one for one in steps if not one.needs_sequences]
    stateful = len(steps) - len(others)
    return not stateful or (stateful == 1 and not any(one.decoupled for one in others))


class Repository(repository.Repository):
    model_kind = ModelFolder
    sequence_kind = SequenceFolder

    def __init__(self, random, faults):
        self.folders = folders = {}
        self._random = random

        def perhaps(chance, folder_kind, name, *arguments):
            if random.random() < chance:
                folders[name] = folder_kind(name, *arguments)

        perhaps(1, self.model_kind, "plain", Kind.PLAIN, random, faults)
        perhaps(0.3, self.model_kind, "other", Kind.PLAIN, random, faults)
        perhaps(0.3, self.model_kind, "caller", Kind.CALLER, random, faults, "plain")
        perhaps(0.2, self.model_kind, "stream", random.choice(repository.STREAMING), random, faults)
        perhaps(0.5, self.sequence_kind, "talk", Kind.PLAIN, random, faults)
        perhaps(0.2, self.sequence_kind, "chatter", Kind.THREADED, random, faults)
        perhaps(0.2, self.sequence_kind, "iterate", Kind.RESCHEDULING, random, faults)
        perhaps(0.6, EnsembleFolder, "inner", random, faults, folders)
        perhaps(0.3, EnsembleFolder, "outer", random, faults, folders)

    def edit(self):
        folder, edit = super().edit()
        folder.edited = True
        return folder, edit

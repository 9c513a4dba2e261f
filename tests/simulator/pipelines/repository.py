"""A repository of models that stream or call others, and of ensembles with random graphs.

Every model takes `x` and perhaps `w`, and gives `y` and `z`, so any can follow any other.
"""

from enum import Enum, auto
from itertools import count

from msgspec.structs import replace

from shoal.config.model import StepSpec
from shoal.config.scheduling import Batching
from shoal.scheduler.core.events import Scanned
from tests.simulator import repository
from tests.simulator.repository import LOAD_DEFECTS, defect_of
from tests.support.core.sources import MS, SECOND, ensemble, source, spec, tensor

INPUTS = (tensor("x"), tensor("w", optional=True))
OUTPUTS = (tensor("y"), tensor("z"))


class Kind(Enum):
    PLAIN = auto()
    BLOCKING = auto()  # Streams during its batch.
    THREADED = auto()  # Streams after it.
    RESCHEDULING = auto()  # Sends one response a batch.
    CALLER = auto()
    ENSEMBLE = auto()


STREAMING = (Kind.BLOCKING, Kind.THREADED, Kind.RESCHEDULING)
# The kinds of model in a repository, in order. All but the first and the last may be left out.
_KINDS = (Kind.PLAIN, *STREAMING, Kind.CALLER, Kind.ENSEMBLE, Kind.CALLER, Kind.ENSEMBLE)


class Folder:
    """A model's folder, and the `EDITS` that an operator may make to it.

    Version 1 is always there, so that steps can name it.
    """

    def __init__(self, name, kind, random):
        self.name = name
        self.kind = kind
        self.decoupled = kind in STREAMING
        self.steps = ()
        # A caller's code computes the names of its callees, and so mentions none.
        self.mentions = () if kind is Kind.CALLER else None
        self.present = True
        self.ever_removed = self.ever_dropped = False
        self.stop_first = random.random() < 0.15
        self.versions = {}  # The fingerprint of each version's files.
        self._random = random
        self._revisions = count()
        self._write(1)

    def change_files(self):
        self._write(self._random.choice(list(self.versions)))

    def toggle_presence(self):
        self.present = not self.present
        self.ever_removed = True

    def repair(self):
        self.present = True
        for version, fingerprint in self.versions.items():
            if defect_of(fingerprint):
                self._write(version)

    EDITS = (*(change_files,) * 4, repair, toggle_presence)

    def _write(self, version, defect=""):
        self.versions[version] = f"{self.name} {version} {next(self._revisions)}:{defect}"


class ModelFolder(Folder):
    def __init__(self, name, kind, random, timeout_ns):
        super().__init__(name, kind, random)
        batching = random.choice([None, Batching((8,)), Batching((4, 8), MS)])
        self._spec = replace(
            spec(batching, inputs=INPUTS),
            outputs=OUTPUTS,
            decoupled=self.decoupled,
            iterative=kind is Kind.RESCHEDULING,
        )
        self._timeout_ns = timeout_ns
        self._traffic = random.random() < 0.5
        self.change_instances()

    def read(self):
        return source(
            self.name,
            self.versions,
            self._instances,
            self._spec,
            calls=self.mentions,
            execution_timeout_ns=self._timeout_ns,
            load_timeout_ns=SECOND,
            retry=True,
            stop_first=self.stop_first,
            traffic=tuple((version, 1) for version in self.versions if self._traffic),
        )

    def toggle_version(self):
        if self.versions.pop(2, None):
            self.ever_dropped = True
        else:
            self._write(2)

    def change_instances(self):
        self._instances = self._random.randint(1, 2)

    def break_files(self):
        self._write(self._random.choice(list(self.versions)), self._random.choice(LOAD_DEFECTS))

    EDITS = (*Folder.EDITS, *(toggle_version,) * 3, change_instances, break_files)


class EnsembleFolder(Folder):
    def __init__(self, name, random, earlier):
        super().__init__(name, Kind.ENSEMBLE, random)
        self.steps = random_steps(random, list(earlier))
        self.decoupled = any(earlier[step.model].decoupled for step in self.steps)
        self._max_inflight = random.choice([0, 0, 1, 2])

    def read(self):
        return ensemble(
            self.name,
            *self.steps,
            inputs=INPUTS,
            outputs=OUTPUTS,
            fingerprint=self.versions[1],
            max_inflight_requests=self._max_inflight,
            stop_first=self.stop_first,
        )


def random_steps(random, models):
    """Return a random graph of steps over these models, listed in random order."""
    size = random.randint(1, 4)
    # The ensemble's `y` comes from its last step, and its `z` from any.
    exported = {f"y{size - 1}": "y", f"z{random.randrange(size)}": "z"}
    steps, available = [], ["x"]
    for index in range(size):
        inputs = {"x": random.choice(available[-3:])}
        if second := random.choice([None, "w", random.choice(available)]):
            inputs["w"] = second
        outputs = {name: exported.get(f"{name}{index}", f"{name}{index}") for name in "yz"}
        version = 1 if random.random() < 0.2 else None
        steps.append(StepSpec(random.choice(models), version, inputs, outputs))
        available += outputs.values()
    random.shuffle(steps)
    return tuple(steps)


class Repository(repository.Repository):
    """Random folders. An ensemble's steps are all earlier in `folders`, so there is no cycle."""

    def __init__(self, random, faults):
        self.folders = {}
        self._random = random
        timeout_ns = 60 * SECOND if faults.harmless else 2 * SECOND
        for index, kind in enumerate(_KINDS):
            name = f"{kind.name.lower()}{index}"
            if 0 < index < len(_KINDS) - 1 and random.random() < 0.4:
                continue
            if kind is Kind.ENSEMBLE:
                self.folders[name] = EnsembleFolder(name, random, self.folders)
            else:
                self.folders[name] = ModelFolder(name, kind, random, timeout_ns)

    def scan(self, scan):
        present = self.present
        names = list(present) if scan.everything else [n for n in scan.names if n in present]
        for name in names:  # The loop appends the steps of each ensemble.
            uses = present[name].read().uses
            names += [used for used in uses if used in present and used not in names]
        return Scanned(scan.ticket, tuple(present), tuple(present[name].read() for name in names))

"""Requests that say what each model is to do for them, and the checks on how they may fail."""

from collections import Counter

from msgspec import field

from shoal.errors import Code
from shoal.ipc.credit import WINDOW_BYTES
from tests.simulator import requests
from tests.simulator.faults import Faults
from tests.simulator.pipelines.oracle import Oracle, TooMuchWorkError
from tests.simulator.pipelines.repository import STREAMING, Kind
from tests.simulator.requests import Poison
from tests.simulator.timeline import require
from tests.support.core.sources import MS

MODEL_ERROR = "the model objects"  # The error that a model returns for a poison request.
STALLED = "nothing of it was read"


class Request(requests.Request):
    """A request, with the script that the simulated models follow for it."""

    # How many responses each decoupled model streams.
    lengths: dict[str, int] = field(default_factory=dict)
    callees: dict[str, str] = field(default_factory=dict)  # The model that each caller calls.
    max_depth: int = 0  # How deeply calls may nest.
    poisons: str = ""  # The model that its poison acts on.
    # How long its client takes to read each response. With None the client never reads.
    pause_ns: int | None = 0
    oracle: Oracle | None = None
    # The fingerprints of the versions that were served when it reached the scheduler.
    fingerprints: set[str] | None = None
    work_done: Counter = field(default_factory=Counter)  # How often each `Work` has begun.

    def __repr__(self):
        return f"request {self.number} to {self.model}"

    @property
    def topic(self):
        """Requests with the same topic have the same inputs."""
        return self.number

    @property
    def input_stamp(self):
        return f"{self.topic}:0"

    def callee(self, work):
        return self.callees.get(work.model) if work.depth < self.max_depth else None

    def poison_for(self, model):
        return self.poison if model == self.poisons else None


class Requests(requests.Requests):
    def new(self, model, version, length):
        world, random = self._world, self._world.random
        folders = world.repository.folders
        request = Request(len(self._all), model, version, random.randint(1, 2), 24)
        request.inputs = random.choice([["x"], ["x", "w"]])
        request.outputs = random.choice([None, None, ["y"], ["z"], ["z", "y"]])
        self._all.append(request)
        if world.faults != Faults():
            self._make_difficult(request)
            try:
                request.oracle = Oracle(request, folders)
                return request
            except TooMuchWorkError:
                request.max_depth = 0
        request.lengths = dict.fromkeys(folders, 1)
        request.oracle = Oracle(request, folders)
        return request

    def began(self, request, work, load):
        """A worker has begun `work`. Check that it is needed, and runs on the right version."""
        named = request.oracle.runs.get(work)
        require(named, f"{request} ran a step that it does not need: {work}")
        require(None in named or load.version in named, f"{request} ran on another version")
        request.work_done[work] += 1
        if not self._world.only_harmless_faults:
            return
        require(request.work_done[work] <= len(named), f"{request} ran a step twice: {work}")
        folders = self._world.repository.folders
        # Under `stop_first` the request may have waited for the next versions before it began.
        displaced = any(folder.stop_first for folder in folders.values())
        is_nested = work.depth or folders[request.model].kind is Kind.ENSEMBLE
        if is_nested and not (displaced or self._ever_removed(request)):
            kept = load.source.fingerprints[load.version] in request.fingerprints
            require(kept, f"{request} did not keep its versions")

    def succeed(self, request):
        request.succeeded = True
        self.outcomes["succeeded"] += 1

    def fail(self, request, failure):
        self.outcomes[failure.code.name] += 1
        if self._world.only_harmless_faults:
            excused = self._is_excusable(request, failure)
            require(excused, f"{request} failed without cause: {failure.message}")

    def _is_excusable(self, request, failure):
        """Whether this failure is expected even in a run without faults."""
        folders, message = self._world.repository.folders, failure.message
        if MODEL_ERROR in message:
            return request.poison is not None
        if "deadlock" in message:
            return self._world.cycles and any(work.depth for work in request.oracle.runs)
        if "drifted" in message:
            return request.oracle.uneven
        if STALLED in message:  # A step may wait as long for a reload as for a reader.
            stopped = any(folders[name].stop_first for name in request.oracle.models)
            return request.pause_ns is None or stopped
        if "it has been replaced" in message and any(work.depth for work in request.oracle.runs):
            # The first ever call by a computed name may find that its model has stopped for good.
            callers = [folders[work.model] for work in request.oracle.runs]
            if any(one.mentions == () for one in callers) and any(
                one.stop_first for one in callers
            ):
                return True
        folder = folders[request.model]
        withdrawn = request.version == 2 and folder.ever_dropped and folder.stop_first
        absent = failure.code in (Code.UNAVAILABLE, Code.NOT_FOUND)
        return absent and (withdrawn or self._ever_removed(request))

    def _ever_removed(self, request):
        return not request.oracle.models.isdisjoint(self._world.repository.ever_removed)

    def _make_difficult(self, request):
        """Give a request random streams, calls, a slow reader or poison."""
        world, random, chance = self._world, self._world.random, self._world.timeline.chance
        folders = world.repository.folders
        request.lengths = {name: random.choice([0, 1, 1, 2, 2, 3]) for name in folders}
        # A stream that holds up its batch stays within its window, or it would hold up others.
        unblocking = [name for name, one in folders.items() if one.kind in STREAMING[1:]]
        if chance(0.15):
            request.rows, request.length = 1, WINDOW_BYTES // 8
            request.lengths |= {name: 12 for name in unblocking if chance(0.7)}
        elif chance(0.03) and unblocking:
            request.lengths[random.choice(unblocking)] = 40
        request.pause_ns = (
            None if chance(world.faults.unread_stream) else random.choice([0, 0, 20 * MS])
        )
        request.max_depth = random.randint(0, 3)
        served = world.served()
        for index, (name, folder) in enumerate(folders.items()):
            callees = list(folders) if world.cycles else list(folders)[:index]
            if folder.kind is Kind.CALLER and (callees := [n for n in callees if n in served]):
                request.callees[name] = random.choice(callees)
        if chance(world.faults.poison):
            # A crash would take other requests' streams with it.
            request.poison = (
                Poison.FAILS if world.only_harmless_faults else random.choice(list(Poison))
            )
            request.poisons = random.choice(list(folders))

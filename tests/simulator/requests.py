"""The clients' requests, and the checks on how each may run and end."""

from collections import Counter
from enum import Enum, auto

from msgspec import Struct

from shoal.errors import Code
from shoal.scheduler.core.queues.dispatcher import MAX_BLAMELESS_RETRIES
from tests.simulator.timeline import require


class Poison(Enum):
    """What a bad request does to the model."""

    FAILS = auto()  # Only its own response is an error.
    RAISES = auto()
    CRASHES = auto()


class Request(Struct):
    """One client's request, with what has happened to it so far."""

    number: int
    model: str
    version: int | None  # None if the client names no version.
    rows: int
    length: int
    poison: Poison | None = None
    inputs: list[str] | None = None  # None leaves the optional ones to chance.
    outputs: list[str] | None = None
    runs: int = 0
    blameless_runs: int = 0  # How many of its runs ended because the worker asked to be restarted.
    succeeded: bool = False
    excused: bool = False  # Whether its models' own settings may fail it on an idle server.

    @property
    def input_stamp(self):
        return f"request {self.number}"

    def output_stamp(self, version):
        return f"version {version} answers {self.number}"

    @property
    def output_shapes(self):
        return dict.fromkeys("yz"[: 1 + self.number % 2], (self.rows, self.length))

    def runs_on(self, load, alone):
        """Count a run on the worker that was given `load`, and check that it is allowed."""
        self.runs += 1
        require(load.source.name == self.model, f"{self} ran on another model")
        require(self.version in (None, load.version), f"{self} ran on another version")
        most = 2 + min(self.blameless_runs, MAX_BLAMELESS_RETRIES)
        require(self.runs == 1 or (self.runs <= most and alone), f"{self} was retried wrongly")


class Requests:
    """Every request of a run, and a count of how they ended."""

    def __init__(self, world):
        self.outcomes = Counter()
        self._world = world
        self._all = []

    def new(self, model, version, length):
        timeline = self._world.timeline
        request = Request(len(self._all), model, version, timeline.random.randint(1, 3), length)
        if timeline.chance(self._world.faults.poison):
            request.poison = timeline.random.choice(list(Poison))
        self._all.append(request)
        return request

    def request_for(self, infer):
        """Return the request that an `Infer` message was made from."""
        return self._all[int(infer.details.id)]

    def succeed(self, request):
        require(request.poison is None, f"{request} succeeded, though it is poison")
        request.succeeded = True
        self.outcomes["succeeded"] += 1

    def fail(self, request, failure):
        self.outcomes[failure.code.name] += 1
        world = self._world
        if world.only_harmless_faults and request.poison is None:
            withdrawn = world.repository.withdrawn_while_stopped(request.model, request.version)
            excused = withdrawn and failure.code is Code.UNAVAILABLE
            require(excused, f"{request} failed without cause: {failure.message}")

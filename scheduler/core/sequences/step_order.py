"""Keeps the requests of a sequence in order on their way through an ensemble.

A *stateful* model is one with sequences, and the steps before it may answer out of order, or fail.
So each sequence has a first-in, first-out *line* for each stateful model in the ensemble. A request
takes its places in these when it arrives, and sends a step only when it is first in that step's
lines. A request that fails before it gets there keeps its place. When that place comes first, the
sequence is aborted: the requests before it have been sent, and none after it can run on the old
state.

A model with sequences and an inner ensemble both keep the order in which they are given requests,
so the next request may follow as soon as one has been sent. A model whose code calls a stateful one
does not, and there the next request waits for the answer.
"""

from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import islice

from msgspec import Struct

from shoal.config.model import StepSpec
from shoal.errors import ShoalError
from shoal.ipc.messages.base import Failure
from shoal.scheduler.core.requests.job import Job
from shoal.scheduler.core.routing.directory import ModelDirectory
from shoal.scheduler.core.routing.generation import RouteTarget
from shoal.scheduler.core.routing.ties import ModelTies
from shoal.scheduler.core.sequences.flags import SequenceId, did_not_run, id_of, starts
from shoal.scheduler.core.sequences.router import SequenceRouters
from shoal.scheduler.core.timers import Actor, Timers

_Model = tuple[str, int | None]  # A name, and the version if one is named.
# The ensemble's name, the sequence's id, and the model that the line leads to.
_LineKey = tuple[str, SequenceId, _Model]


class _StepRule(Struct):
    """How one step is kept in order."""

    models: list[_Model]  # The step waits in the line of each of these models.
    # Whether the next request waits for this step's answer, and not only until it is sent.
    until_answered: bool


class _LinePlace(Struct, eq=False):
    """One request's place in one line."""

    key: _LineKey
    request: "OrderedRequest | None"  # None for a request that was refused before it began.
    # The request's steps that have yet to pass. A place with none leaves as soon as it is first.
    steps: set[int]
    failure: str | None = None  # Why one of those steps never reached the model.


class OrderedRequest:
    """One request's places in the lines. A step *passes* when the next request may follow it."""

    def __init__(self, order: "StepOrder", job: Job, origin: RouteTarget, actor: Actor) -> None:
        self.job = job
        self.origin = origin  # The ensemble, with the steps that this request is bound to.
        self.actor = actor  # Woken when one of its places comes first.
        # The places of each step that has not passed yet, by the step's index.
        self.places: dict[int, list[_LinePlace]] = {}
        # The steps that pass only when they have been answered.
        self.until_answered: set[int] = set()
        self._order = order

    def add_step(self, step: int, places: list[_LinePlace], until_answered: bool) -> None:
        self.places[step] = places
        if until_answered:
            self.until_answered.add(step)

    def ahead_of(self, step: int) -> list[Job]:
        """The earlier requests that this step waits for. With none, it may be sent."""
        firsts = (self._order.first(place.key) for place in self.places.get(step, ()))
        return [one.job for one in firsts if one is not self]

    def passed(self, step: int, failure: str | None) -> None:
        """Let later requests follow at this step. `failure` is set if the step was lost."""
        for place in self.places.pop(step):
            place.steps.remove(step)
            place.failure = place.failure or failure
            if failure is not None and self.job.cancelled:
                self._order.cancel_behind(place)
            self._order.move_up(place.key)


class StepOrder:
    """All the lines, of all ensembles. It also aborts sequences for any part that refuses a job."""

    def __init__(
        self,
        sequence_routers: SequenceRouters,
        directory: ModelDirectory,
        ties: ModelTies,
        timers: Timers,
    ) -> None:
        self._lines: dict[_LineKey, deque[_LinePlace]] = {}
        # By ensemble and sequence id, the start that has yet to pass all of its stateful steps.
        self._starting: dict[tuple[str, SequenceId], OrderedRequest] = {}
        self._sequence_routers = sequence_routers.by_model
        self._directory = directory
        self._ties = ties
        self._timers = timers

    def __len__(self) -> int:
        """How many records are kept. The simulator checks that none leaks."""
        return len(self._lines) + len(self._starting)

    def keeps_state(self, name: str) -> bool:
        """Whether a request to this model may reach one with sequences."""
        return bool(self._stateful(name)) or self._may_call_stateful(name)

    def join(self, request: OrderedRequest, needed: Collection[int]) -> None:
        """Give a request that has just arrived its places, for the steps that it needs."""
        ensemble, binding = request.origin.generation, request.origin.steps
        assert binding is not None
        name, sequence_id = ensemble.source.name, id_of(request.job.infer)
        streaming = [step for step in needed if binding.decoupled[step]]
        places: dict[_Model, _LinePlace] = {}
        for step, rule in self._rules(ensemble.spec.steps, streaming).items():
            if step not in needed:
                continue
            for model in rule.models:
                if model not in places:
                    place = places[model] = _LinePlace((name, sequence_id, model), request, set())
                    self._lines.setdefault(place.key, deque()).append(place)
                places[model].steps.add(step)
            request.add_step(step, [places[model] for model in rule.models], rule.until_answered)
        if places and starts(request.job.infer):
            self._starting[name, sequence_id] = request

    def starting(self, name: str, sequence_id: SequenceId) -> OrderedRequest | None:
        """The request that starts this sequence, while it is on its way to a stateful step."""
        return self._starting.get((name, sequence_id))

    def abort_sequence(
        self, name: str, version: int | None, sequence_id: SequenceId, failure: str
    ) -> None:
        """A request to this model was refused or lost. Abort its sequence wherever that has state.

        For an ensemble, the abort waits in line behind the requests that are still on their way.
        """
        stateful = self._stateful(name)
        if name in stateful:
            self._sequence_routers[name].abort_sequence(sequence_id, version, did_not_run(failure))
        elif steps := self._steps_of(name, version):
            rules = self._rules(steps, ()).values()
            for model in dict.fromkeys(model for rule in rules for model in rule.models):
                key = name, sequence_id, model
                line = self._lines.setdefault(key, deque())
                # Consecutive refusals share one place, so that they cannot make the line grow.
                if not line or line[-1].request is not None:
                    line.append(_LinePlace(key, None, set(), failure))
                    self.move_up(key)
        else:  # A model whose code calls stateful ones.
            for callee in stateful:
                self._sequence_routers[callee].abort_sequence(
                    sequence_id, None, did_not_run(failure)
                )

    def abort_sequence_of(self, job: Job, name: str, version: int, failure: Failure) -> None:
        """Abort the sequence of a job that this version of a model has refused, if it has one."""
        if sequence_id := id_of(job.infer):
            self.abort_sequence(
                name, version if job.infer.names_version else None, sequence_id, failure.message
            )

    def first(self, key: _LineKey) -> OrderedRequest:
        request = self._lines[key][0].request
        assert request is not None, "a place without a request leaves as soon as it is first"
        return request

    def cancel_behind(self, place: _LinePlace) -> None:
        """Cancel the requests behind a cancelled one, up to a start, as a model's queue does."""
        line = self._lines[place.key]
        for later in islice(line, line.index(place) + 1, None):
            if (
                later.request is None
                or later.request.job.cancelled
                or starts(later.request.job.infer)
            ):
                return
            later.request.job.cancel()

    def move_up(self, key: _LineKey) -> None:
        """Remove the finished places from the front of a line, and wake the next request."""
        line, (name, sequence_id, model) = self._lines[key], key
        while line and not line[0].steps:
            place = line.popleft()
            if place.failure is not None:
                self.abort_sequence(*model, sequence_id, place.failure)
            start = self.starting(name, sequence_id)
            if start is not None and start is place.request and not start.places:
                del self._starting[name, sequence_id]
        if line:
            self._timers.wake(self.first(key).actor)
        else:
            del self._lines[key]

    def _rules(self, steps: Sequence[StepSpec], streaming: Collection[int]) -> dict[int, _StepRule]:
        """Return the rule of each step that must be kept in order, by the step's index.

        `streaming` has the indexes of the decoupled steps.
        """
        stateful = {step.model: self._stateful(step.model) for step in steps}
        rules = {}
        for index, step in enumerate(steps):
            own = stateful[step.model]  # The stateful models that this step may reach.
            others = {one for name in stateful if name != step.model for one in stateful[name]}
            keeps_order = step.model in own or self._steps_of(step.model, step.version)
            has_state = own or self._may_call_stateful(step.model)
            models: list[_Model] = [(step.model, step.version)]
            # Sending in order is enough only if the step keeps that order, and no other step's
            # model leads to the same state.
            if has_state and not (keeps_order and others.isdisjoint(own)):
                models += [(one, None) for one in own if one != step.model]
                rules[index] = _StepRule(models, until_answered=True)
            # A stream that had overtaken an earlier one could block its model while it waits.
            elif has_state or index in streaming:
                rules[index] = _StepRule(models, until_answered=False)
        return rules

    def _may_call_stateful(self, name: str) -> bool:
        """Whether a request to this model may lead to a call, while any model has sequences.

        Code may compute its callee's name, so the callee is not known before the first call.
        """
        return self._ties.may_call(name) and any(
            one.keeps_state for one in self._sequence_routers.values()
        )

    def _stateful(self, name: str) -> list[str]:
        """The models with sequences that a request to this one may reach, itself included."""
        reached = sorted({name, *self._ties.reach(name)} & self._sequence_routers.keys())
        return [one for one in reached if self._sequence_routers[one].keeps_state]

    def _steps_of(self, name: str, version: int | None) -> Sequence[StepSpec]:
        """The steps of a served ensemble. Any other model has none."""
        with suppress(ShoalError):
            return self._directory.find(name, version).spec.steps
        return ()

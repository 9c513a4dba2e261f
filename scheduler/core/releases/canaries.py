"""Takes the traffic from a canary that fails nearly every request while its peer succeeds.

It reads the counters on a timer, so a request costs it nothing. Only requests that name no version
count against one: a client that names it could otherwise demote it with bad requests.
"""

from typing import Final

from msgspec import Struct

from shoal.log.records import Subject
from shoal.scheduler.core.models.lifecycle import ModelLifecycle
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.routing.generation import Generation
from shoal.scheduler.core.routing.ties import ModelTies
from shoal.scheduler.core.timers import MILLISECOND_NS, Timers

CHECK_INTERVAL_NS: Final = 100 * MILLISECOND_NS
MIN_REQUESTS: Final = 10
MIN_PEER_REQUESTS: Final = 5
FAILING_SHARE: Final = 0.9
SUCCEEDING_SHARE: Final = 0.8


class _Counts(Struct, frozen=True):
    successes: int
    failures: int


class _Watch(Struct):
    """One version under one `shoal.traffic`. A change to either gives it a new chance."""

    traffic: tuple[tuple[int, int], ...]
    since: dict[Generation, _Counts]  # Of it and its peers, when its present window began.
    demotion: str = ""


class Canaries:
    def __init__(self, timers: Timers, outbox: Outbox, ties: ModelTies) -> None:
        self._timers = timers
        self._outbox = outbox
        self._ties = ties
        self._split: dict[ModelLifecycle, None] = {}
        self._watches: dict[Generation, _Watch] = {}

    def model_changed(self, model: ModelLifecycle) -> None:
        if len(_sharing(model)) > 1 or model in self._split:
            self._split[model] = None
            self._timers.wake(self)

    def advance(self, now_ns: int) -> None:
        earlier, self._watches = self._watches, {}
        for model in self._split:
            sharing = _sharing(model)
            for generation in sharing if len(sharing) > 1 else ():
                watch = earlier.get(generation)
                if watch is None or watch.traffic != _traffic(model):
                    watch = _Watch(_traffic(model), {one: _counts(one) for one in sharing})
                self._watches[generation] = watch
                if not watch.demotion:
                    self._judge(generation, watch, sharing)
        for model in list(self._split):
            model.demote(self._demoted(model))
            if len(_sharing(model)) < 2:
                del self._split[model]
        if self._split:
            self._timers.wake_at(self, now_ns + CHECK_INTERVAL_NS)

    def _judge(self, generation: Generation, watch: _Watch, sharing: list[Generation]) -> None:
        now = {one: _counts(one) for one in sharing}
        if now.keys() != watch.since.keys():
            watch.since = now
        successes = {one: now[one].successes - watch.since[one].successes for one in sharing}
        failures = {one: now[one].failures - watch.since[one].failures for one in sharing}
        failed, answered = failures[generation], failures[generation] + successes[generation]
        if answered < MIN_REQUESTS:
            return
        peer = max((one for one in sharing if one is not generation), key=successes.__getitem__)
        peer_answered = successes[peer] + failures[peer]
        # The cache of an ensemble or a caller may be answering the peer's whole share for it.
        weights = dict(watch.traffic)
        peer_share = answered * weights[peer.version] / (weights[generation.version] or 1)
        is_spared = peer_share >= 4 * MIN_PEER_REQUESTS and now[peer].successes > 0
        is_known = peer_answered >= MIN_PEER_REQUESTS or (is_spared and not failures[peer])
        if failed >= FAILING_SHARE * answered and not is_known:
            return
        watch.since = now
        if (
            failed >= FAILING_SHARE * answered
            and successes[peer] >= SUCCEEDING_SHARE * peer_answered
        ):
            watch.demotion = (
                f"it failed {failed} of {answered} requests, while version {peer.version} "
                + (
                    f"answered {successes[peer]} of {peer_answered}"
                    if peer_answered
                    else "failed none"
                )
            )
            until = "until its files or shoal.traffic change"
            text = (
                f"{generation.label} is a canary that loses its traffic {until}: {watch.demotion}"
            )
            self._outbox.error(text, Subject(generation.source.name, generation.version))

    def _demoted(self, model: ModelLifecycle) -> dict[int, str]:
        """Tied models with the same split are one canary, so they lose a version together."""
        if len(_sharing(model)) < 2:
            return {}
        tied = self._ties.tied_to(model.name)
        demoted = {}
        for other in self._split:
            if other is not model and other.name in tied and _traffic(other) == _traffic(model):
                for one in _sharing(other):
                    if one.unavailable_reason or (
                        one in self._watches and self._watches[one].demotion
                    ):
                        demoted[one.version] = (
                            f"it goes together with {one.label}, which is failing"
                        )
        watches = {one.version: self._watches[one] for one in _sharing(model)}
        return demoted | {version: one.demotion for version, one in watches.items() if one.demotion}


def _traffic(model: ModelLifecycle) -> tuple[tuple[int, int], ...]:
    return model.source.options.traffic if model.source else ()


def _sharing(model: ModelLifecycle) -> list[Generation]:
    return [model.serving[version] for version, _ in _traffic(model) if version in model.serving]


def _counts(generation: Generation) -> _Counts:
    return _Counts(generation.statistics.succeeded, generation.statistics.unpinned_failures)

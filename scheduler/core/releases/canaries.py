"""Takes the traffic from a canary that fails nearly every request while another version succeeds.

A canary is any version that `shoal.traffic` gives a share of the requests. Only failures of
requests that name no version count against it. Otherwise a client could demote it by naming it in
bad requests.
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
# A version is demoted if it fails `FAILING_SHARE` of at least `MIN_REQUESTS`, while the baseline
# succeeds in `SUCCEEDING_SHARE` of at least `MIN_BASELINE_REQUESTS`. The baseline is whichever
# other version has the most successes.
MIN_REQUESTS: Final = 10
MIN_BASELINE_REQUESTS: Final = 5
FAILING_SHARE: Final = 0.9
SUCCEEDING_SHARE: Final = 0.8


class _RequestCounts(Struct, frozen=True):
    successes: int
    failures: int


class _CanaryRecord(Struct):
    """What is known of one generation. A change to `shoal.traffic` gives it a new record."""

    traffic: tuple[tuple[int, int], ...]
    # The counters of all the model's canaries when the present window of requests began.
    window_start: dict[Generation, _RequestCounts]
    demotion_reason: str | None = None


class CanaryMonitor:
    """Reads the versions' counters on a timer, so that it adds nothing to the request path."""

    def __init__(self, timers: Timers, outbox: Outbox, ties: ModelTies) -> None:
        self._timers = timers
        self._outbox = outbox
        self._ties = ties
        self._watched: dict[ModelLifecycle, None] = {}  # The models that have canaries.
        self._records: dict[Generation, _CanaryRecord] = {}

    def model_changed(self, model: ModelLifecycle) -> None:
        if _canaries_of(model) or model in self._watched:
            self._watched[model] = None
            self._timers.wake(self)

    def advance(self, now_ns: int) -> None:
        earlier, self._records = self._records, {}
        for model in self._watched:
            canaries, traffic = _canaries_of(model), model.configured_traffic
            for canary in canaries:
                record = earlier.get(canary)
                if record is None or record.traffic != traffic:
                    record = _CanaryRecord(traffic, {one: _counts(one) for one in canaries})
                self._records[canary] = record
                if record.demotion_reason is None:
                    self._judge(canary, record, canaries)
        for model in list(self._watched):
            model.demote(self._versions_to_demote(model))
            if not _canaries_of(model):
                del self._watched[model]
        if self._watched:
            self._timers.wake_at(self, now_ns + CHECK_INTERVAL_NS)

    def _judge(self, canary: Generation, record: _CanaryRecord, canaries: list[Generation]) -> None:
        """If the canary's window has enough requests, decide on it and begin the next window."""
        now = {one: _counts(one) for one in canaries}
        if now.keys() != record.window_start.keys():
            record.window_start = now
        start = record.window_start
        successes = {one: now[one].successes - start[one].successes for one in canaries}
        failures = {one: now[one].failures - start[one].failures for one in canaries}
        failed, answered = failures[canary], failures[canary] + successes[canary]
        if answered < MIN_REQUESTS:
            return
        is_failing = failed >= FAILING_SHARE * answered
        baseline = max((one for one in canaries if one is not canary), key=successes.__getitem__)
        baseline_answered = successes[baseline] + failures[baseline]
        # The baseline may get few requests because an ensemble's or a caller's cache answers them.
        # It then counts as working if it has ever succeeded, and has not failed in this window.
        weights = dict(record.traffic)
        baseline_expected = answered * weights[baseline.version] / (weights[canary.version] or 1)
        baseline_is_cached = (
            baseline_expected >= 4 * MIN_BASELINE_REQUESTS and now[baseline].successes > 0
        )
        can_compare = baseline_answered >= MIN_BASELINE_REQUESTS or (
            baseline_is_cached and not failures[baseline]
        )
        if is_failing and not can_compare:
            return  # The window stays open until the baseline has had enough requests.
        record.window_start = now
        if is_failing and successes[baseline] >= SUCCEEDING_SHARE * baseline_answered:
            reason = f"it failed {failed} of {answered} requests, while version {baseline.version} "
            if baseline_answered:
                reason += f"answered {successes[baseline]} of {baseline_answered}"
            else:
                reason += "failed none"
            record.demotion_reason = reason
            until = "until its files or shoal.traffic change"
            text = f"{canary.label} is a canary that loses its traffic {until}: {reason}"
            self._outbox.error(text, Subject(canary.source.name, canary.version))

    def _versions_to_demote(self, model: ModelLifecycle) -> dict[int, str]:
        """Return the model's versions that should get no traffic, each with the reason.

        Tied models with the same `shoal.traffic` send a request to the same version of each. So if
        that version fails in one of them, all of them demote it.
        """
        canaries = _canaries_of(model)
        if not canaries:
            return {}
        tied = self._ties.tied_to(model.name) - {model.name}
        reasons = {}
        for other in self._watched:
            if other.name not in tied or other.configured_traffic != model.configured_traffic:
                continue
            for one in _versions_with_traffic(other):
                record = self._records.get(one)
                if one.unavailable_reason or (record and record.demotion_reason):
                    reasons[one.version] = f"it goes together with {one.label}, which is failing"
        for canary in canaries:
            if reason := self._records[canary].demotion_reason:
                reasons[canary.version] = reason
        return reasons


def _versions_with_traffic(model: ModelLifecycle) -> list[Generation]:
    """Return the serving generations that `shoal.traffic` names."""
    return [model.serving[one] for one, _ in model.configured_traffic if one in model.serving]


def _canaries_of(model: ModelLifecycle) -> list[Generation]:
    """Return the generations that share the model's traffic. One version alone is no canary."""
    generations = _versions_with_traffic(model)
    return generations if len(generations) > 1 else []


def _counts(generation: Generation) -> _RequestCounts:
    return _RequestCounts(
        generation.statistics.succeeded, generation.statistics.unversioned_failures
    )

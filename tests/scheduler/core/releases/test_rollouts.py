"""When a rollout goes on to its next step, and when it goes back."""

import random

import pytest

from shoal.ipc.messages.commands import GetRollout, Rollback, StartRollout
from shoal.ipc.reports.rollouts import RolloutPlan
from shoal.scheduler.core.releases.rollout import HANG_NS
from shoal.scheduler.core.releases.verdict import (
    ReleaseSample,
    fails_more,
    is_slower,
    may_fail_more,
)
from tests.support.core.rig import Rig
from tests.support.core.sources import MS, SECOND, source


def timed(*times_ms):
    sample = ReleaseSample()
    for time_ms in times_ms:
        sample.observe(time_ms * MS)
    return sample


@pytest.mark.parametrize(
    ("new", "old", "worse"),
    [
        ((5, 5), (95, 0), True),
        ((4, 4), (95, 0), False),
        ((100, 10), (2000, 20), True),
        ((100, 30), (2000, 500), False),
        ((100_000, 1100), (10**6, 10_000), False),
        ((10, 9), (0, 0), True),
        ((100, 9), (0, 0), False),
    ],
)
def test_errors_count_against_a_release_only_if_clearly_above_the_old_ones(new, old, worse):
    assert bool(fails_more(ReleaseSample(*new), ReleaseSample(*old))) is worse


def test_a_release_that_is_as_good_is_seldom_taken_for_worse_however_often_it_is_tested():
    chance, alarms = random.Random(0), 0
    for _ in range(100):
        new, old, alarmed = ReleaseSample(), ReleaseSample(), False
        for number in range(2000):
            side = new if number % 10 == 0 else old
            side.requests += 1
            side.errors += chance.random() < 0.05
            alarmed |= side is new and bool(fails_more(new, old))
        alarms += alarmed
    assert alarms <= 2


def test_a_few_errors_call_for_more_requests_and_then_fade():
    old = ReleaseSample(4000, 0)
    assert (
        may_fail_more(ReleaseSample(20, 3), old),
        may_fail_more(ReleaseSample(400, 3), old),
    ) == (True, False)


@pytest.mark.parametrize(
    ("new", "waiting_ms", "old", "quantile"),
    [
        ([100] * 10, [], [20] * 10, "p50"),
        ([100] * 9, [], [20] * 10, None),
        ([5] * 10, [], [1] * 10, None),
        ([20] * 90 + [500] * 10, [], [20] * 100, "p95"),
        ([20] * 4, [500] * 6, [20] * 10, "p50"),
    ],
)
def test_latency_counts_if_it_is_well_above_the_old_one_and_above_noise(
    new, waiting_ms, old, quantile
):
    reason = is_slower(timed(*new), [one * MS for one in waiting_ms], timed(*old), 2, 0)
    assert reason is None if quantile is None else quantile in reason


def rolling_out(**plan):
    rig = Rig(source())
    rig.repository["m"] = source(versions={2: "b"})
    rig.ask(StartRollout("m", RolloutPlan((50, 100), **plan)))
    return rig


def report(rig):
    return rig.ask(GetRollout("m")).rollout


def test_a_step_needs_both_its_time_and_its_requests():
    rig = rolling_out(step_secs=10, step_requests=2)
    rig.send(4)
    rig.finish_all()
    rig.wait(9 * SECOND)
    assert (report(rig).percent, sorted(one.version for one in rig.replies.values())) == (
        50,
        [1, 1, 2, 2],
    )
    rig.wait(60 * SECOND)
    assert (report(rig).percent, rig.serving()) == (100, [1])
    rig.send(2)
    rig.finish_all()
    rig.wait(SECOND)
    assert (report(rig).state, rig.serving(), list(rig.workers)) == ("completed", [2], [2])


def test_a_rollout_without_requests_goes_back_in_the_end():
    rig = rolling_out(step_limit_secs=100)
    rig.wait(101 * SECOND)
    assert ("too few to judge" in report(rig).reason, list(rig.workers)) == (True, [1])


def test_a_release_that_hangs_goes_back_and_its_request_may_still_finish():
    rig = rolling_out()
    rig.send(2)
    rig.finish(1)
    rig.wait(HANG_NS + SECOND)
    assert "unanswered" in report(rig).reason
    rig.finish(2)
    assert (rig.results, list(rig.workers)) == ({1: "ok", 2: "ok"}, [1])


def test_the_old_release_takes_what_was_queued_for_one_that_is_given_up():
    rig = rolling_out()
    rig.send(6)
    rig.ask(Rollback("m"))
    for _ in range(5):
        rig.finish(1)
    assert sorted(reply.version for reply in rig.replies.values()) == [1] * 5


def test_a_restart_in_mid_rollout_serves_the_old_release():
    rig = rolling_out()
    assert Rig(*rig.repository.values(), after=rig).serving() == [1]


def test_a_change_to_a_tied_model_ends_a_rollout_and_loads_both():
    rig = rolling_out()
    rig.reload(source("caller", calls=("m",)))
    assert (report(rig).state, rig.serving(), rig.serving("caller")) == ("rolled_back", [2], [1])

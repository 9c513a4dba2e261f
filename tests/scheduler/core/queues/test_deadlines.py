"""Refusing what cannot finish in time, and only that."""

import pytest

from shoal.config.scheduling import Batching, QueuePolicy
from shoal.ipc.messages.inference import RequestDetails
from shoal.ipc.reports.models import FailureCause
from shoal.scheduler.core.queues.run_times import RunTimes
from tests.support.core.load_rig import LoadRig
from tests.support.core.rig import FRONTEND, Rig
from tests.support.core.sources import MS, SECOND, source, spec

OVERRIDE = QueuePolicy(allow_timeout_override=True)
RUN_NS = 300 * MS


def with_known_run_time(rows=1, policy=OVERRIDE, instances=1, levels=0, **options):
    """A model whose batches are known to take `RUN_NS`."""
    batching = Batching((rows,), policy=policy, levels=levels, default_level=levels)
    rig = Rig(source(declares=spec(batching, rows), instances=instances, **options))
    warm(rig, instances)
    for size in range(1, rows + 1):
        run(rig, size, RUN_NS)
    return rig


def warm(rig, instances=1, duration_ns=0):
    """Give each worker its first batch."""
    for _ in range(instances):
        run(rig, 1, duration_ns)


def run(rig, times, duration_ns, **traits):
    rig.send(times, **traits)
    rig.wait(duration_ns)
    rig.finish()


def is_refused(rig, timeout_ms=0, priority=0, **traits):
    number = rig.send(
        details=RequestDetails(priority=priority, timeout_us=timeout_ms * 1000), **traits
    )
    assert rig.results.get(number) in (None, "UNAVAILABLE")
    return number in rig.results


@pytest.mark.parametrize(
    ("rows", "instances", "ahead", "elapsed_ms", "finish_ms"),
    [
        (1, 1, 1, 0, 600),
        (1, 1, 1, 200, 400),
        (1, 1, 1, 900, 300),
        (1, 1, 3, 0, 1200),
        (1, 2, 3, 0, 600),
        (1, 2, 4, 0, 900),
        (4, 1, 7, 0, 600),
        (4, 1, 8, 0, 900),
    ],
)
def test_under_a_backlog_a_request_is_refused_at_once_unless_it_can_finish(
    rows, instances, ahead, elapsed_ms, finish_ms
):
    rig = with_known_run_time(rows, instances=instances)
    rig.send(ahead)
    rig.wait(elapsed_ms * MS)
    assert is_refused(rig, finish_ms - 1)
    assert not is_refused(rig, finish_ms + 10)
    assert rig.statistics()[0].failures[FailureCause.REJECTED] == 1


def test_the_refusal_says_by_how_much():
    rig = with_known_run_time()
    rig.send()
    number = rig.send(timeout_us=500_000)
    assert "deadline, which it would miss by about 110 ms" in rig.replies[number].failure.message
    assert number in rig.wait_for_frees()


@pytest.mark.parametrize(
    ("policy", "options", "timeout_ms", "refused"),
    [
        (OVERRIDE, {}, 400, True),
        (QueuePolicy(), {}, 400, False),
        (QueuePolicy(allow_timeout_override=True, delays=True), {}, 400, False),
        (QueuePolicy(0, 400 * MS, True), {}, 0, False),
        (QueuePolicy(0, 400 * MS, True), {}, 700, False),
        (QueuePolicy(), {"latency_target_ns": 400 * MS}, 0, True),
        (QueuePolicy(delays=True), {"latency_target_ns": 400 * MS}, 0, True),
        (OVERRIDE, {"latency_target_ns": 400 * MS}, 700, True),
        (OVERRIDE, {"latency_target_ns": 700 * MS}, 400, True),
        (OVERRIDE, {"latency_target_ns": 700 * MS}, 0, False),
    ],
)
def test_prediction_applies_only_to_the_target_and_to_a_requests_own_timeout(
    policy, options, timeout_ms, refused
):
    rig = with_known_run_time(policy=policy, **options)
    rig.send()
    assert is_refused(rig, timeout_ms) == refused


def test_a_model_without_dynamic_batching_can_have_a_target():
    rig = Rig(source(latency_target_ns=700 * MS))
    warm(rig)
    run(rig, 1, RUN_NS)
    assert [is_refused(rig) for _ in range(3)] == [False, False, True]


def test_nothing_is_refused_while_an_instance_is_free():
    rig = with_known_run_time(instances=2, latency_target_ns=MS)
    first, second, third = (rig.request() for _ in range(3))
    rig.tell(FRONTEND, first, second, third)
    assert rig.batches[-2:] == [[first.id], [second.id]]
    assert rig.results[third.id] == "UNAVAILABLE"


def test_a_target_does_not_refuse_what_waits_only_for_its_batch_to_fill():
    rig = Rig(source(declares=spec(Batching((8,), 50 * MS)), latency_target_ns=10 * MS))
    run(rig, 2, 50 * MS)
    assert rig.results == {1: "ok", 2: "ok"}


def test_nothing_is_predicted_before_a_batch_has_been_timed():
    rig = Rig(source(latency_target_ns=10 * MS))
    rig.send(5)
    rig.wait(10 * MS - 1)
    assert rig.results == {}
    rig.wait(1)
    assert rig.results == dict.fromkeys([2, 3, 4, 5], "UNAVAILABLE")


@pytest.mark.parametrize("instances", [1, 3])
def test_the_slow_first_batch_of_a_worker_refuses_nothing(instances):
    rig = Rig(source(instances=instances, latency_target_ns=SECOND))
    for _ in range(2):
        warm(rig, instances, 10 * SECOND)
        rig.send(4 * instances)
        rig.finish_all()
        assert set(rig.results.values()) == {"ok"}
        for peer in list(rig.workers):
            rig.exit(peer)
        rig.wait(60 * SECOND)


def test_an_urgent_request_is_judged_by_the_work_ahead_of_it_only():
    rig = with_known_run_time(levels=2)
    rig.send(9)
    assert is_refused(rig, 700, priority=2)
    assert not is_refused(rig, 700, priority=1)
    assert is_refused(rig, 700, priority=1)


def test_each_shape_has_its_own_time():
    rig = with_known_run_time()
    run(rig, 1, 10 * RUN_NS, x=100)
    rig.send()
    assert is_refused(rig, 3000, x=100)
    assert not is_refused(rig, 700)


@pytest.mark.parametrize(
    ("rows", "instances", "ahead", "priority", "finish_ms"),
    [
        (1, 2, [(100, 0), (1, 0), (1, 0), (1, 0)], 0, 1200),
        (1, 2, [(100, 0)] + [(1, 0)] * 40, 0, 7800),
        (1, 2, [(1, 0), (1, 0), (100, 0), (1, 0)], 0, 900),
        (1, 1, [(1, 0), (100, 2), (100, 2), (1, 1)], 1, 900),
        (4, 1, [(1, 0), (1, 0), (100, 0), (101, 0)], 0, 600),
    ],
    ids=[
        "one running elsewhere",
        "one running elsewhere for part of the wait",
        "one that will run elsewhere",
        "those of lower priority",
        "those behind the batch that it joins",
    ],
)
def test_slow_requests_that_are_not_in_its_way_do_not_count(
    rows, instances, ahead, priority, finish_ms
):
    rig = with_known_run_time(rows, instances=instances, levels=2 * priority)
    run(rig, 1, 10 * RUN_NS, x=100)
    for length, level in ahead:
        rig.send(x=length, details=RequestDetails(priority=level))
    assert is_refused(rig, finish_ms - 1, priority)
    assert not is_refused(rig, finish_ms + 10, priority)


def test_when_a_batch_overruns_those_made_late_give_their_places_to_others():
    rig = with_known_run_time(2)
    rig.send(2)
    late = rig.send(timeout_us=650_000)
    patient = [rig.send(timeout_us=2_000_000) for _ in range(2)]
    rig.wait(400 * MS)
    rig.finish()
    assert (rig.results[late], rig.batches[-1]) == ("UNAVAILABLE", patient)


def test_a_late_request_that_keeps_nobody_waiting_still_runs():
    rig = with_known_run_time()
    rig.send()
    late = rig.send(timeout_us=650_000)
    rig.wait(400 * MS)
    rig.finish_all()
    assert rig.results[late] == "ok"


def test_a_retry_that_a_reload_moves_to_a_busy_worker_is_not_judged_again():
    declares = spec(Batching((2,)), 2)
    rig = Rig(source(declares=declares, latency_target_ns=SECOND, retry=True))
    rig.send(2)
    rig.reload(source(versions={1: "second"}, declares=declares, latency_target_ns=SECOND))
    rig.send()
    rig.exit(1, "was killed by SIGSEGV")
    rig.finish_all()
    assert rig.results == dict.fromkeys([1, 2, 3], "ok")


def test_under_lasting_overload_the_queue_is_kept_shorter():
    rig = with_known_run_time(latency_target_ns=20 * RUN_NS + 10 * MS)
    assert [is_refused(rig) for _ in range(100)].count(False) == 20
    admitted = 0
    for _ in range(15):
        rig.wait(RUN_NS)
        rig.finish()
        admitted += not is_refused(rig)
    assert admitted == 15 - 10  # None until the queue is down to half.
    while rig.statistics()[0].pending:
        rig.wait(RUN_NS)
        rig.finish()
    assert [is_refused(rig) for _ in range(30)].count(False) == 19


def test_a_target_can_be_set_and_lifted_without_new_workers():
    rig = Rig(source())
    rig.send(3)
    rig.reload(source(latency_target_ns=700 * MS))
    rig.wait(RUN_NS)
    rig.finish()
    assert is_refused(rig)
    rig.reload(source())
    assert not is_refused(rig)
    assert list(rig.workers) == [1]


@pytest.mark.parametrize(
    ("learnt", "asked", "expected_ms"),
    [
        ([], (4, 100), 0),
        ([(4, 100, 80)], (4, 101), 80),
        ([(4, 100, 5000), (4, 100, 80)], (4, 100), 80),
        ([(4, 100, 70), (4, 100, 5000), (4, 100, 90)], (4, 100), 80),
        ([(4, 100, 10)] * 8 + [(4, 100, 80)] * 8, (4, 100), 80),
        ([(4, 100, 80)], (2, 100), 40),
        ([(4, 100, 80)], (64, 1000), 80),
        ([(1, 100, 30), (32, 100, 500)], (2, 100), 30),
        ([(4, 100, 5000)] + [(3, 100, 60)] * 256, (4, 100), 60),
    ],
    ids=[
        "nothing known",
        "a like size",
        "a slow first batch",
        "a pause",
        "a lasting change",
        "smaller than any",
        "larger than any",
        "the nearest",
        "an old outlier",
    ],
)
def test_a_batchs_duration_is_predicted_from_earlier_ones(learnt, asked, expected_ms):
    run_times = RunTimes()
    for rows, row_bytes, duration_ms in learnt:
        run_times.learn(rows, row_bytes, duration_ms * MS)
    assert run_times.predict_ns(*asked) == expected_ms * MS


@pytest.mark.parametrize(
    ("rows", "batch_ms", "row_ms", "instances", "target_ms"),
    [(4, 5, 0.5, 1, 100), (32, 8, 2.25, 1, 200), (32, 40, 0.2, 1, 150), (8, 20, 2, 3, 100)],
)
@pytest.mark.parametrize("load", [0.5, 3])
def test_goodput_follows_the_load_up_to_capacity_and_stays_there(
    rows, batch_ms, row_ms, instances, target_ms, load
):
    model = source(
        declares=spec(Batching((rows,)), rows),
        instances=instances,
        latency_target_ns=target_ms * MS,
    )
    rig = LoadRig(model, run_ns=lambda batch: (batch_ms + row_ms * len(batch)) * MS)
    capacity = 1000 * instances * rows / (batch_ms + row_ms * rows)
    numbers = [one for one in rig.offer(load * capacity, 3) if rig.sent_ns[one] > SECOND]
    served, refused = rig.latencies_ns(numbers), rig.latencies_ns(numbers, served=False)
    assert max(served) <= target_ms * MS
    assert len(served) >= min(len(numbers), 0.95 * 2 * capacity)
    assert refused.count(0) >= 0.95 * len(refused)

"""Who fails when a batch does, and how lost workers are replaced."""

import logging

import pytest
from msgspec.structs import replace

from shoal.config.scheduling import Batching, QueuePolicy
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.batches import BatchDone, BatchFailedLate
from shoal.ipc.messages.inference import Cancel, Reply, RequestDetails
from shoal.ipc.reports.models import ModelState
from shoal.scheduler.core.events import Kill, WriteLog
from shoal.scheduler.core.instances.restarts import Backoff
from shoal.scheduler.core.queues.dispatcher import UNBATCHED_NS
from tests.support.core.rig import FRONTEND, Rig
from tests.support.core.sources import MS, SECOND, source, spec

either_way = pytest.mark.parametrize(
    "fail", [Rig.crash, lambda rig: rig.finish(raised=True)], ids=["crash", "exception"]
)


def batching(max_queue_size=0, repeatable=True, **options):
    declares = spec(Batching((8,), policy=QueuePolicy(max_queue_size)))
    return Rig(source(declares=replace(declares, repeatable=repeatable), **options))


def wait_for_worker(rig):
    while not rig.workers:
        rig.wait(100 * MS)


def bench(rig):
    for _ in range(4):
        wait_for_worker(rig)
        rig.exit(how="exited with status 3")


@either_way
def test_a_failed_batch_runs_again_singly_and_only_the_culprit_fails(fail):
    rig = batching()
    rig.send(3)
    rig.send(2)
    fail(rig)
    rig.finish()
    fail(rig)
    rig.finish_all()
    assert rig.batches == [[1, 2, 3], [1], [2], [3], [4, 5]]
    assert rig.results == {1: "ok", 2: "INTERNAL", 3: "ok", 4: "ok", 5: "ok"}
    assert rig.wait_for_frees() == [1, 2, 3, 4, 5]


@either_way
@pytest.mark.parametrize(("requests", "retry"), [(1, True), (3, False)])
def test_a_lone_request_or_one_with_side_effects_is_not_run_again(fail, requests, retry):
    rig = batching(retry=retry)
    rig.send(requests)
    fail(rig)
    assert len(rig.batches) == 1
    assert list(rig.results.values()) == ["INTERNAL"] * requests


@either_way
@pytest.mark.parametrize(
    ("repeatable", "retry", "runs"),
    [(False, None, 1), (False, True, 2), (True, None, 2), (True, False, 1)],
)
def test_by_default_only_a_backend_without_side_effects_retries(fail, repeatable, retry, runs):
    rig = batching(repeatable=repeatable, retry=retry)
    rig.send(2)
    fail(rig)
    rig.finish_all()
    assert sum(1 in batch for batch in rig.batches) == runs


@either_way
def test_after_a_failed_batch_requests_run_singly_until_none_has_failed_for_a_while(fail):
    rig = batching(repeatable=False)
    rig.send(2)
    fail(rig)
    rig.wait(UNBATCHED_NS - 1)
    rig.send(2)
    rig.finish()
    fail(rig)
    rig.wait(UNBATCHED_NS - 1)
    rig.send(2)
    rig.finish_all()
    rig.wait(SECOND)
    rig.send(2)
    assert rig.batches == [[1, 2], [3], [4], [5], [6], [7, 8]]


def test_a_slow_replacement_does_not_use_up_the_time_of_running_singly():
    rig = batching(repeatable=False)
    rig.holding = {"loads"}
    rig.send(2)
    rig.crash()
    rig.send(2)
    rig.wait(3 * UNBATCHED_NS)
    rig.load()
    rig.finish_all()
    rig.wait(UNBATCHED_NS)
    rig.send(2)
    assert rig.batches == [[1, 2], [3], [4], [5, 6]]


@either_way
def test_a_request_that_fails_alone_does_not_stop_batching(fail):
    rig = batching(repeatable=False)
    rig.send()
    fail(rig)
    rig.send(2)
    assert rig.batches == [[1], [2, 3]]


@either_way
def test_a_cancelled_request_is_not_run_again(fail):
    rig = batching()
    rig.send(3)
    rig.tell(FRONTEND, Cancel(2))
    fail(rig)
    rig.finish_all()
    assert rig.batches == [[1, 2, 3], [1], [3]]


@either_way
def test_a_full_queue_does_not_refuse_the_retries(fail):
    rig = batching(max_queue_size=2)
    rig.send(2)
    rig.send(2)
    fail(rig)
    rig.finish_all()
    assert rig.results == dict.fromkeys([1, 2, 3, 4], "ok")


def test_a_returned_error_fails_its_own_request_and_causes_no_retry():
    rig = batching()
    rig.send(3)
    rig.finish(failing={2})
    assert (rig.results, rig.batches) == ({1: "ok", 2: "INTERNAL", 3: "ok"}, [[1, 2, 3]])


def test_a_crash_is_logged_with_its_signal_model_and_request():
    rig = batching()
    rig.send(details=RequestDetails("order-13"))
    rig.crash()
    (error,) = [log.text for log in rig.done(WriteLog) if log.level == logging.ERROR]
    assert all(word in error for word in ("SIGSEGV", "'m'", "order-13"))
    assert "SIGSEGV" in rig.replies[1].failure.message


@pytest.mark.parametrize("replies_late", [False, True])
def test_an_overrun_batch_fails_whole_at_once_but_is_held_until_the_worker_lets_go(replies_late):
    rig = batching(execution_timeout_ns=SECOND)
    rig.holding = {"exits"}
    rig.send(2)
    rig.send()
    rig.wait(SECOND - 1)
    assert rig.results == {}
    rig.wait(1)
    assert rig.results == {1: "INTERNAL", 2: "INTERNAL"}
    assert rig.done(Kill) == [Kill(1, dump_stack=True)]
    assert rig.wait_for_frees() == []
    if replies_late:
        rig.finish()
        assert (rig.wait_for_frees(), rig.batches) == ([1, 2], [[1, 2]])
    rig.exit()
    assert (rig.wait_for_frees(), rig.batches) == ([1, 2], [[1, 2], [3]])


def test_queued_requests_wait_for_the_replacement():
    rig = batching()
    rig.holding = {"loads"}
    rig.exit()
    rig.send(2)
    rig.wait(20 * SECOND)
    rig.load()
    rig.finish()
    assert rig.results == {1: "ok", 2: "ok"}


@pytest.mark.parametrize(
    ("in_batch", "has_answered", "delays_ms", "benched"),
    [
        (False, True, [0, 100, 200, 5_000, 10_000, 20_000, 40_000, 60_000, 60_000], True),
        (True, False, [0, 0, 100, 200, 400, 800] + [1_000] * 100, False),
        (True, True, [0, 0, 100, 200, 400, 800] + [1_000] * 100, False),
    ],
)
def test_replacements_back_off(in_batch, has_answered, delays_ms, benched):
    backoff = Backoff()
    if has_answered:
        backoff.survived()
    delays = [backoff.lost(MS, in_batch) // MS for _ in delays_ms]
    assert (delays, backoff.benched) == (delays_ms, benched)


def test_a_worker_that_lived_a_minute_resets_the_back_off():
    backoff = Backoff()
    assert [backoff.lost(lived_ns, False) for lived_ns in (0, 0, 60 * SECOND)] == [0, 100 * MS, 0]


@pytest.mark.parametrize("load_ns", [0, 20 * SECOND])
def test_runs_of_crashing_requests_between_good_ones_leave_the_model_available(load_ns):
    rig = Rig(source())
    rig.holding = {"loads"}
    for _ in range(3):
        rig.send()
        rig.finish()
        good = rig.send(21)
        for _ in range(20):
            rig.crash()
            assert rig.catalog.ready
            wait_for_worker(rig)
            rig.wait(load_ns)
            rig.load()
        rig.finish()
        assert rig.results[good] == "ok"


def test_requests_that_crash_every_worker_never_make_the_model_unready():
    rig = Rig(source())
    for _ in range(100):
        wait_for_worker(rig)
        rig.send()
        rig.crash()
        assert rig.catalog.ready and rig.index()[0][2] is ModelState.READY
    assert rig.now_ns > 90 * SECOND  # About one restart a second.


def test_a_model_that_keeps_dying_is_unavailable_with_a_reason_and_tried_again():
    rig = Rig(source(), source("other"))
    for _ in range(4):
        rig.wait(SECOND)
        rig.exit(1 if 1 in rig.workers else max(rig.workers), "exited with status 3")
    (_, _, state, reason), other = rig.index()
    assert (state, other[2], rig.catalog.ready) == (ModelState.UNAVAILABLE, ModelState.READY, False)
    assert "exited with status 3" in reason
    rig.send()
    assert rig.results == {1: "UNAVAILABLE"}
    rig.wait(5 * SECOND)
    assert (rig.index()[0][2], rig.catalog.ready) == (ModelState.READY, True)


def test_benching_the_last_instance_refuses_what_was_waiting():
    rig = Rig(source())
    rig.holding = {"loads"}
    rig.exit()
    rig.send(2)
    for _ in range(3):
        assert rig.results == {}
        wait_for_worker(rig)
        rig.load(failure="no such file")
    assert rig.results == {1: "UNAVAILABLE", 2: "UNAVAILABLE"}
    assert "no such file" in rig.replies[1].failure.message


def test_one_benched_instance_leaves_the_others_serving():
    rig = Rig(source(instances=2))
    for _ in range(4):
        rig.wait(SECOND)
        rig.exit(max(rig.workers))
    rig.send()
    rig.finish()
    assert (rig.results, rig.catalog.ready, list(rig.workers)) == ({1: "ok"}, True, [1])


def test_a_reload_tries_a_benched_model_at_once():
    rig = Rig(source())
    bench(rig)
    rig.reload()
    assert (rig.catalog.ready, len(rig.workers)) == (True, 1)


def test_a_worker_that_answers_unasked_is_replaced():
    rig = Rig(source())
    rig.tell(1, BatchDone([Reply(7, [])]), BatchDone([]))
    rig.send()
    rig.finish()
    assert (rig.done(Kill), rig.states, rig.results) == ([Kill(1)], {2: "serving"}, {1: "ok"})


@pytest.mark.parametrize("replies", [0, 1, 3])
def test_a_worker_that_miscounts_its_replies_is_replaced_and_holds_its_batch_till_it_exits(replies):
    rig = batching()
    rig.holding = {"exits"}
    rig.send(2)
    rig.tell(1, BatchDone([Reply(1, [])] * replies))
    assert (rig.states, rig.results, rig.wait_for_frees()) == ({1: "killed"}, {}, [])
    rig.exit()
    rig.finish_all()
    assert rig.results == {1: "ok", 2: "ok"}


def test_lowering_the_count_keeps_a_healthy_instance_and_not_a_benched_one():
    rig = Rig(source(instances=2))
    rig.exit(1)
    for _ in range(3):
        rig.wait(SECOND)
        rig.exit(max(rig.workers))
    rig.reload(source(instances=1))
    rig.wait(60 * SECOND)
    assert rig.states == {2: "serving"}
    rig.reload(source(instances=2))
    assert [worker.load.instance.name for worker in rig.workers.values()] == ["m_1", "m_0"]


def test_a_batch_that_raises_shows_no_client_what_may_be_anothers_input():
    rig = batching(repeatable=False)
    rig.send(2)
    rig.tell(
        1, BatchDone([Reply(n, [], 1, Failure("KeyError: 'secret'")) for n in (1, 2)], raised=True)
    )
    assert all("(KeyError)" in one.failure.message for one in rig.replies.values())
    assert not any("secret" in one.failure.message for one in rig.replies.values())
    assert any("secret" in log.text for log in rig.done(WriteLog))


def test_requests_run_singly_after_a_batch_that_overlapped_has_failed():
    rig = batching(repeatable=False)
    rig.tell(1, BatchFailedLate(3))
    rig.send(2)
    assert rig.batches == [[1]]

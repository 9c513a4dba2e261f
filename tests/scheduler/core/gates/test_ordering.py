"""`preserve_ordering`. `rig.replies` has the order in which responses left."""

from itertools import permutations

import pytest

from shoal.config.scheduling import Batching, QueuePolicy
from shoal.ipc.credit import WINDOW_BYTES
from shoal.scheduler.core.events import Exited, FrontendsStopped, StopSignalled
from tests.support.core.gate_rig import GateRig, changed, model
from tests.support.core.pipeline_rig import decoupled
from tests.support.core.rig import FRONTEND
from tests.support.core.sources import MS, SECOND, ensemble, step


def ordered(name="m", instances=2, max_rows=1, policy=None, levels=0, **traits):
    batching = Batching((max_rows,), 0, policy or QueuePolicy(), levels, levels, {}, True)
    return model(name, batching, max_rows, instances=instances, **traits)


def two_running(found=None, **settings):
    rig = GateRig(found or ordered(), **settings)
    rig.post("a")
    rig.post("b")
    return rig


@pytest.mark.parametrize("order", list(permutations((1, 2, 3))))
def test_responses_leave_in_order_however_instances_finish(order):
    rig = GateRig(ordered(instances=3))
    rig.send(3)
    for index, peer in enumerate(order):
        rig.work(peer, failure=("no",) if peer == 2 else None)
        unfinished = min(order[index + 1 :], default=4)
        assert list(rig.replies) == list(range(1, unfinished))
    assert rig.held_blocks == 0


def test_order_holds_across_lanes():
    rig = GateRig(ordered(instances=1, max_rows=4))
    rig.tell(FRONTEND, *[rig.request(x=length) for length in (1, 2, 1)])
    rig.work_off()
    assert (rig.batches, list(rig.replies)) == ([[1, 3], [2]], [1, 2, 3])


def test_a_hit_waits_for_an_earlier_miss():
    rig = GateRig(ordered(cached=True), cache_bytes=1 << 20)
    rig.ran("a")
    rig.post("b")
    rig.post("a")
    assert list(rig.replies) == [1]
    assert (rig.work_off(), list(rig.replies), rig.held_blocks) == ("m", [1, 2, 3], 2)


def test_a_split_request_keeps_its_place():
    rig = GateRig(ordered(splits=True))
    rig.post(rows=6)
    rig.post()
    rig.work_off()
    assert (rig.batches[-1], list(rig.replies)) == ([1], [1, 2])


def test_retried_requests_keep_their_places():
    rig = GateRig(ordered(max_rows=2, retry=True))
    rig.send(3)
    rig.work(2)
    rig.finish(1, raised=True)
    rig.work(2)
    assert (rig.work_off(), list(rig.replies), rig.held_blocks) == ("m", [1, 2, 3], 0)


def test_each_level_has_its_own_order():
    rig = GateRig(ordered(instances=3, levels=2))
    for priority in (2, 1, 0):
        rig.post(priority=priority)
    for peer in (3, 2, 1):
        rig.work(peer)
    assert list(rig.replies) == [2, 1, 3]


def test_steps_are_ordered_too():
    rig = GateRig(ensemble("m", step("a")), ordered("a", max_rows=8))
    rig.post()
    rig.post()
    rig.work(2)
    assert not rig.replies
    rig.cancel(2)
    rig.work(1)
    assert (rig.results, rig.held_blocks) == ({2: "CANCELLED", 1: "ok"}, 0)


def test_refusals_timeouts_and_cancels_leave_at_once():
    rig = two_running(ordered(policy=QueuePolicy(max_size=2, timeout_ns=MS)))
    rig.send(3)
    rig.cancel(4)
    rig.wait(MS)
    assert list(rig.results.items()) == [(5, "UNAVAILABLE"), (4, "CANCELLED"), (3, "UNAVAILABLE")]


@pytest.mark.parametrize("cancelled", [1, 2])
def test_a_cancelled_request_holds_up_no_other_and_is_held_by_none(cancelled):
    rig = two_running()
    rig.work(2)
    rig.cancel(cancelled)
    assert list(rig.replies) == [2]
    assert (rig.work_off(), list(rig.replies), rig.held_blocks) == ("m", [2, 1], 0)


def test_a_delayed_request_gives_up_its_place_and_is_still_cached():
    policy = QueuePolicy(allow_timeout_override=True, delays=True)
    rig = GateRig(ordered(instances=1, policy=policy, cached=True), cache_bytes=1 << 20)
    rig.post("a")
    rig.post("b", timeout_us=1000)
    rig.post("c")
    rig.wait(2 * MS)
    rig.work_off()
    assert (list(rig.replies), rig.ran("b")) == ([1, 3, 2], "")


def test_calls_from_models_take_no_place_and_meet_no_limit():
    rig = two_running(queue_requests=1)
    rig.work(2)
    call = rig.call_with("m", "m")
    rig.work(2)
    assert (rig.returned[call].failure, rig.replies) == (None, {})


@pytest.mark.parametrize("limit", [{"queue_requests": 1}, {"queue_bytes": 4096}])
def test_held_responses_are_bounded(limit):
    rig = two_running(**limit)
    rig.work(2, size_bytes=4096)
    assert "waiting for an earlier one" in rig.replies[rig.post()].failure.message
    assert rig.counts().refusals == {"ordering": 1}
    rig.work(1)
    assert (rig.ran(), rig.held_blocks) == ("m", 0)


def two_streams():
    rig = GateRig(decoupled(batching=Batching((2,), preserve_ordering=True)))
    rig.send(2)
    return rig, *rig.defer()


def test_the_first_stream_flows_and_the_next_waits_for_its_end():
    rig, first, second = two_streams()
    for infer in (second, first, second):
        rig.respond(infer)
    assert [reply.id for reply in rig.responses] == [1]
    rig.respond(first, final=True)
    rig.respond(second, final=True)
    assert ([reply.id for reply in rig.responses], list(rig.replies)) == ([1, 2, 2], [1, 2])
    assert rig.held_blocks == 0


def test_a_stream_that_fills_its_window_gives_up_its_place_so_that_its_model_can_go_on():
    rig, _, second = two_streams()
    rig.respond(second, size_bytes=WINDOW_BYTES // 2)
    assert not rig.responses
    rig.respond(second, size_bytes=WINDOW_BYTES // 2)
    assert [reply.id for reply in rig.responses] == [2, 2]


def stop(rig):
    rig.handle(StopSignalled(), FrontendsStopped())
    rig.wait(60 * SECOND)


@pytest.mark.parametrize(
    ("event", "results"),
    [
        (stop, {1: "UNAVAILABLE", 2: "ok"}),
        (GateRig.crash, {1: "INTERNAL", 2: "ok"}),
        (lambda rig: rig.reload(changed(ordered())), {1: "ok", 2: "ok"}),
        (lambda rig: rig.handle(Exited(FRONTEND, "was killed")), {}),
    ],
)
def test_nothing_stays_held(event, results):
    rig = two_running()
    rig.work(2)
    event(rig)
    rig.work_off()
    assert (list(rig.results.items()), rig.held_blocks) == (list(results.items()), 0)

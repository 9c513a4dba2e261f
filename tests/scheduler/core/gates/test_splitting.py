"""`shoal.split_oversized`: how pieces are sent, counted, stopped and rejoined."""

import pytest
from msgspec.structs import replace

from shoal.config.scheduling import Batching, Padding, QueuePolicy
from shoal.ipc.reports.models import FailureCause
from shoal.ipc.shm.blocks import OFFSET_BITS
from shoal.scheduler.core.events import Exited, FrontendsStopped, StopSignalled
from tests.support.core.gate_rig import SPLITTING, GateRig, changed, ensemble_with, model
from tests.support.core.rig import FRONTEND
from tests.support.core.sources import MS, SECOND, ensemble, source, spec, step

M = model(max_rows=2, splits=True)
SHAPES = {
    "model": [M],
    "step": [ensemble("m", step("a")), model("a", max_rows=2, splits=True)],
    "ensemble": [ensemble_with(SPLITTING | {"max_batch_size": 2}, "m", step("a")), model("a")],
    "both": [
        ensemble_with(SPLITTING | {"max_batch_size": 4}, "m", step("a")),
        model("a", max_rows=2, splits=True),
    ],
}
every_shape = pytest.mark.parametrize("sources", SHAPES.values(), ids=SHAPES)


def failures(rig):
    return {cause: count for cause, count in rig.counts().failures.items() if count}


@every_shape
def test_pieces_are_rejoined_and_the_request_is_counted_once(sources):
    rig = GateRig(*sources)
    rig.ran(rows=7)
    (y,) = rig.replies[1].outputs
    assert (y.shape, [piece.elements for piece in y.pieces]) == ((7, 1), [2, 2, 2, 1])
    assert (rig.counts().succeeded, rig.counts().rows, failures(rig)) == (1, 7, {})
    assert rig.counts(sources[-1].name).executions == 4
    assert (rig.held_blocks, rig.wait_for_frees()) == (0, [1])


def test_a_request_that_fits_is_left_alone():
    rig = GateRig(M)
    rig.ran(rows=2)
    assert rig.replies[1].outputs[0].pieces is None


def test_rows_keep_their_order_when_pieces_finish_out_of_it():
    rig = GateRig(model(max_rows=2, splits=True, instances=2))
    rig.post(rows=3)
    rig.work(2)
    rig.work(1)
    assert [piece.elements for piece in rig.replies[1].outputs[0].pieces] == [2, 1]


def test_other_requests_come_between_the_pieces():
    rig = GateRig(M)
    rig.post(rows=10)
    rig.post()
    rig.work_off()
    assert [rows for _, rows in rig.runs] == [2, 2, 1, 2, 2, 2]


@every_shape
@pytest.mark.parametrize(
    ("fault", "result", "cause"),
    [
        (lambda rig: rig.work(failure=("no",)), "INTERNAL", FailureCause.BACKEND),
        (GateRig.crash, "INTERNAL", FailureCause.BACKEND),
        (lambda rig: rig.cancel(1), "CANCELLED", FailureCause.CANCELED),
        (lambda rig: rig.handle(Exited(FRONTEND, "was killed")), None, FailureCause.CANCELED),
    ],
)
def test_a_failure_or_a_cancel_fails_the_request_once_and_stops_the_rest(
    sources, fault, result, cause
):
    rig = GateRig(*sources)
    rig.post(rows=8)
    rig.work()
    fault(rig)
    rig.wait(5 * SECOND)
    assert len(rig.work_off()) <= 1  # One may have begun.
    assert (rig.results.get(1), failures(rig), rig.held_blocks) == (result, {cause: 1}, 0)


def test_a_failure_names_its_rows():
    rig = GateRig(M)
    rig.post(rows=5)
    rig.work()
    rig.work(failure=("no",))
    assert rig.replies[1].failure.message == "in rows 2 to 3: no"


@pytest.mark.parametrize(
    ("traits", "problem"),
    [
        ({"shape": (2, 3)}, "'y' is UINT8 [2, 3] from row 2, not UINT8 [2, 1]"),
        ({"shape": (1, 1)}, "'y' is UINT8 [1, 1] from row 2, not UINT8 [2, 1]"),
        ({"shape": ()}, "'y' is UINT8 [] from row 2"),
        ({"datatype": "INT8"}, "'y' is INT8 [2, 1] from row 2"),
    ],
)
def test_outputs_that_do_not_match_are_an_error(traits, problem):
    rig = GateRig(M)
    rig.post(rows=4)
    rig.work()
    rig.work(**traits)
    assert problem in rig.replies[1].failure.message
    assert (failures(rig), rig.held_blocks) == ({FailureCause.BACKEND: 1}, 0)


def limited(policy, in_ensemble):
    batching = Batching((2,), policy=policy)
    if in_ensemble:
        return GateRig(SHAPES["ensemble"][0], model("a", batching, max_rows=2))
    return GateRig(model("m", batching, max_rows=2, splits=True))


@pytest.mark.parametrize("in_ensemble", [False, True])
@pytest.mark.parametrize("policy", [QueuePolicy(max_size=1), QueuePolicy(timeout_ns=MS)])
def test_limits_and_timeouts_apply_to_the_first_piece_only(policy, in_ensemble):
    rig = limited(policy, in_ensemble)
    rig.post(rows=12)
    while rig.running:
        rig.wait(5 * MS)
        rig.work()
    assert rig.results == {1: "ok"}
    rig.post(rows=2)
    rig.post(rows=2)
    rig.post(rows=12)
    rig.wait(5 * MS)
    assert (rig.results[4], len(rig.work_off()) <= 2, rig.held_blocks) == ("UNAVAILABLE", True, 0)
    cause = "step" if in_ensemble else "queue_full" if policy.max_size else "queue_timeout"
    assert list(rig.counts().refusals) == [cause]


@every_shape
def test_a_reload_lets_the_old_generation_finish_the_request(sources):
    rig = GateRig(*sources)
    rig.post(rows=8)
    rig.reload(*map(changed, sources))
    while rig.workers.get(1) and rig.running:
        rig.work(1)
    assert (rig.results, rig.states, rig.held_blocks) == ({1: "ok"}, {2: "serving"}, 0)


def test_a_request_with_side_effects_fails_if_new_workers_take_over_in_the_middle():
    found = model(max_rows=2, splits=True, stop_first=True)
    rig = GateRig(found)
    rig.post(rows=8)
    rig.reload(changed(found))
    rig.work_off()
    assert (rig.results, rig.held_blocks) == ({1: "UNAVAILABLE"}, 0)
    assert len(rig.batches) <= 4, "a piece ran twice"


def test_a_request_starts_again_if_new_workers_take_over_in_the_middle():
    found = model(max_rows=2, splits=True, stop_first=True, retry=True)
    rig = GateRig(found)
    rig.post(rows=8)
    rig.reload(changed(found))
    rig.work_off()
    (y,) = rig.replies[1].outputs
    assert len({piece.block >> OFFSET_BITS for piece in y.pieces}) == 1
    assert (y.shape, rig.counts().rows, rig.held_blocks) == ((8, 1), 8, 0)


@every_shape
@pytest.mark.parametrize("in_time", [True, False])
def test_a_stop_waits_for_all_the_pieces_until_its_time_is_up(sources, in_time):
    rig = GateRig(*sources, exit_timeout_ns=SECOND)
    rig.post(rows=8)
    rig.handle(StopSignalled())
    rig.work()
    if in_time:
        rig.work_off()
    rig.handle(FrontendsStopped())
    rig.wait(5 * SECOND)
    assert (rig.results, rig.held_blocks) == ({1: "ok" if in_time else "UNAVAILABLE"}, 0)


def test_a_call_is_split_too():
    rig = GateRig(M, model("c"))
    rig.post(model="c")
    call = rig.call_with("c", "m", rows=5)
    for _ in range(3):
        rig.work(rig.worker("m").peer)
    rig.work()
    assert (rig.returned[call].outputs[0].shape, rig.held_blocks) == ((5, 1), 0)


def test_rejoined_outputs_can_be_split_again_and_cached():
    rig = GateRig(
        ensemble("m", step("a", y="p"), step("b", "p", "q"), step("c", "q")),
        model("a", max_rows=3, splits=True),
        model("b", max_rows=2, splits=True, cached=True),
        model("c", cached=True),
        cache_bytes=1 << 20,
    )
    assert [rig.ran(one, rows=5) for one in "xxy"] == ["aabbbc", "aa", "aabbbc"]


@pytest.mark.parametrize(("trimmed", "rows"), [({"y": "x"}, [4, 2]), ({}, [4, 1, 1])])
def test_a_piece_is_padded_only_if_its_outputs_are_trimmed_again(trimmed, rows):
    padding = Padding(1, {"x": 0}, trimmed)
    declares = replace(spec(Batching((4,)), 4), padding=padding, splits_oversized=True)
    rig = GateRig(source(declares=declares))
    rig.tell(FRONTEND, rig.request(5, x=2), rig.request(1, x=3))
    rig.work_off()
    assert [count for _, count in rig.runs] == rows

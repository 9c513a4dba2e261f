"""Which requests run together, and when: preferred sizes, the delay, and shapes."""

import pytest

from shoal.config.scheduling import Batching
from shoal.ipc.messages.inference import Cancel
from tests.support.core.rig import FRONTEND, Rig
from tests.support.core.sources import MS, SECOND, source, spec, tensor

DELAY_NS = 100 * MS


def batcher(preferred, delay_ns=DELAY_NS, max_rows=8, instances=1, inputs=None):
    declares = spec(Batching(preferred, delay_ns), max_rows, inputs)
    return Rig(source(declares=declares, instances=instances))


def run_out(rig):
    """Finish every batch that is due, and return those that began since the last call."""
    rig.finish_all()
    batches, rig.batches = rig.batches, []
    return batches


@pytest.mark.parametrize(
    ("preferred", "delay_ns", "rows", "at_once", "after_the_delay"),
    [
        ((8,), 0, [1, 1, 1], [[1, 2, 3]], []),
        ((8,), 0, [3, 3, 3], [[1, 2], [3]], []),
        ((2, 4), 0, [1] * 7, [[1, 2, 3, 4], [5, 6], [7]], []),
        ((8,), DELAY_NS, [1, 1, 1], [], [[1, 2, 3]]),
        ((8,), DELAY_NS, [4, 4, 1], [[1, 2]], [[3]]),
        ((2, 4), DELAY_NS, [1] * 5, [[1, 2, 3, 4]], [[5]]),
        ((2, 4), DELAY_NS, [1] * 3, [[1, 2]], [[3]]),
        ((2, 4), DELAY_NS, [3], [], [[1]]),
        ((4,), DELAY_NS, [3, 3], [[1]], [[2]]),
        ((4,), DELAY_NS, [6], [[1]], []),
        ((8,), DELAY_NS, [5, 5, 3], [[1], [2, 3]], []),
    ],
)
def test_batches_count_rows_and_take_the_largest_preferred_size_in_reach(
    preferred, delay_ns, rows, at_once, after_the_delay
):
    rig = batcher(preferred, delay_ns)
    rig.tell(FRONTEND, *map(rig.request, rows))
    assert run_out(rig) == at_once
    rig.wait(DELAY_NS - 1)
    assert run_out(rig) == []
    rig.wait(1)
    assert run_out(rig) == after_the_delay


@pytest.mark.parametrize("declares", [spec(), spec(Batching((1,)), max_rows=0)])
def test_without_dynamic_batching_or_a_batch_dimension_requests_run_singly_in_order(declares):
    rig = Rig(source(declares=declares))
    rig.send(3)
    assert run_out(rig) == [[1], [2], [3]]


def test_without_a_delay_what_arrives_during_a_batch_forms_the_next():
    rig = batcher((8,), delay_ns=0)
    for _ in range(4):
        rig.send()
    assert run_out(rig) == [[1], [2, 3, 4]]


def test_the_delay_runs_from_the_oldest_request_that_still_waits():
    rig = batcher((8,))
    first = rig.send()
    rig.wait(60 * MS)
    rig.send()
    rig.tell(FRONTEND, Cancel(first))
    rig.wait(DELAY_NS - 1)
    assert rig.batches == []
    rig.wait(1)
    assert rig.batches == [[2]]


def test_a_standing_backlog_leaves_in_preferred_sizes_until_the_delay_ends():
    rig = batcher((4, 8), 10 * SECOND, max_rows=16)
    rig.send(23)
    assert list(map(len, run_out(rig))) == [8, 8, 4]
    rig.send(27)
    rig.wait(10 * SECOND)
    assert list(map(len, run_out(rig))) == [8, 16, 6]


@pytest.mark.parametrize(
    ("inputs", "requests", "batches"),
    [
        ((tensor(),), [{"x": 5}, {"x": 7}, {"x": 5}, {"x": 7}], [[1, 3], [2, 4]]),
        ((tensor(ragged=True),), [{"x": 5}, {"x": 7}, {"x": 5}, {"x": 7}], [[1, 2, 3, 4]]),
        (
            (tensor(ragged=True), tensor("k")),
            [{"x": 5, "k": 1}, {"x": 6, "k": 2}, {"x": 7, "k": 1}],
            [[1, 3], [2]],
        ),
        (
            (tensor(dims=(1,)), tensor("k", dims=(1,), optional=True)),
            [{"x": 1}, {"x": 1, "k": 1}, {"x": 1}, {"k": 1, "x": 1}],
            [[1, 3], [2, 4]],
        ),
    ],
    ids=["shapes", "ragged", "partly ragged", "optional inputs, in any order"],
)
def test_only_requests_of_one_kind_share_a_batch(inputs, requests, batches):
    rig = batcher((8,), inputs=inputs)
    rig.tell(FRONTEND, *(rig.request(**lengths) for lengths in requests))
    rig.wait(DELAY_NS)
    assert run_out(rig) == batches


def test_a_full_lane_passes_an_older_one_that_still_waits():
    rig = batcher((2,))
    rig.send(x=5)
    rig.send(2, x=7)
    assert run_out(rig) == [[2, 3]]


def test_an_overdue_lane_is_not_starved_by_full_ones():
    rig = batcher((2,), max_rows=2)
    rig.send(2, x=7)
    rig.send(x=5)
    rig.send(4, x=7)
    rig.wait(DELAY_NS)
    assert run_out(rig) == [[1, 2], [3], [4, 5], [6, 7]]


def test_instances_share_one_queue_and_none_idles_while_a_batch_is_due():
    rig = batcher((2,), instances=3)
    rig.send(8)
    assert rig.batches == [[1, 2], [3, 4], [5, 6]]
    rig.finish(2)
    assert [infer.id for infer in rig.workers[2].batch] == [7, 8]

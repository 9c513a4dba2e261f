"""Which lengths run together, and what the metrics say of it."""

import pytest
from msgspec.structs import replace

from shoal.config.scheduling import Batching, Padding
from shoal.scheduler.core.queues.lanes import bucket_of
from tests.support.core.load_rig import LoadRig
from tests.support.core.rig import FRONTEND, Rig
from tests.support.core.sources import MS, source, spec, tensor


def padded(bounds=(), inputs=None, values=("x",)):
    padding = Padding(1, dict.fromkeys(values, 0), bounds=bounds)
    return source(declares=replace(spec(Batching((8,)), 8, inputs), padding=padding))


def batches_of(model, *requests):
    rig = Rig(model)
    rig.tell(FRONTEND, *(rig.request(**traits) for traits in requests))
    rig.finish_all()
    return rig.batches, rig.statistics()[0]


def test_no_length_is_padded_by_more_than_7_or_a_quarter():
    assert [bucket_of(n) for n in (0, 1, 8, 9, 64, 65, 128, 129)] == [0, 8, 8, 16, 64, 80, 128, 160]
    assert all(0 <= bucket_of(n) - n <= max(7, n / 4) for n in range(10_000))


@pytest.mark.parametrize(
    ("bounds", "lengths", "batches"),
    [
        ((), [5, 7, 5, 7], [[1, 2, 3, 4]]),
        ((), [5, 60, 7, 57, 20], [[1, 3], [2, 4], [5]]),
        ((16, 64), [5, 60, 16, 17], [[1, 3], [2, 4]]),
        ((16,), [5, 60, 1000, 57], [[1], [2, 4], [3]]),
    ],
)
def test_similar_lengths_run_together_and_the_oldest_goes_first(bounds, lengths, batches):
    assert batches_of(padded(bounds), *({"x": length} for length in lengths))[0] == batches


def test_inputs_that_are_not_padded_must_still_match():
    model = padded(inputs=(tensor(), tensor("k")))
    requests = [{"x": 5, "k": 1}, {"x": 6, "k": 2}, {"x": 7, "k": 1}]
    assert batches_of(model, *requests)[0] == [[1, 3], [2]]


def test_a_requests_length_is_that_of_its_longest_padded_input():
    model = padded(inputs=(tensor(), tensor("k")), values=("x", "k"))
    requests = [{"x": 5, "k": 60}, {"x": 5, "k": 5}, {"x": 58, "k": 1}]
    assert batches_of(model, *requests)[0] == [[1, 3], [2]]


def test_padding_is_counted_for_every_row():
    _, statistics = batches_of(padded(), {"x": 5, "rows": 2}, {"x": 8}, {"x": 20})
    assert (statistics.given_positions, statistics.padding_positions) == (38, 6)


@pytest.mark.parametrize(
    ("model", "lengths", "kept_apart"),
    [
        (padded(), [5, 7, 20], 1),
        (padded(), [5] * 8 + [20], 0),
        (source(declares=spec(Batching((8,)))), [5, 7, 5, 7], 2),
    ],
    ids=["another bucket", "no room anyway", "no buckets"],
)
def test_requests_that_only_their_shape_keeps_out_of_a_batch_are_counted(
    model, lengths, kept_apart
):
    _, statistics = batches_of(model, *({"x": length} for length in lengths))
    assert statistics.kept_apart == kept_apart


def test_a_rare_length_waits_no_longer_than_the_rest_under_a_growing_backlog():
    rig = LoadRig(padded(), run_ns=lambda batch: 10 * MS)
    numbers = rig.offer(1000, 1, lambda random: {"x": 500 if random.random() < 0.01 else 5})
    place = {number: index for index, batch in enumerate(rig.batches) for number in batch}
    firsts = [batch[0] for batch in rig.batches]
    assert firsts == sorted(firsts) and len(place) == len(numbers)

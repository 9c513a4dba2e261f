"""Dividing numbered requests by weight."""

from collections import Counter

import pytest

from shoal.config.traffic import nth_turn, pick

splits = pytest.mark.parametrize(
    "weights", [{1: 90, 2: 10}, {1: 1, 2: 1}, {1: 3, 2: 5, 7: 9}, {4: 2}]
)


@splits
@pytest.mark.parametrize("start", [0, 7, 10**12])
def test_any_whole_round_of_turns_is_shared_exactly(weights, start):
    turns = range(start, start + sum(weights.values()))
    assert Counter(pick(weights, turn) for turn in turns) == weights


def test_a_small_share_is_spread_evenly():
    assert [turn for turn in range(40) if pick({1: 90, 2: 10}, turn) == 2] == [9, 19, 29, 39]


@splits
def test_each_versions_turns_can_be_found(weights):
    for version in weights:
        own = [turn for turn in range(250) if pick(weights, turn) == version]
        assert [nth_turn(weights, version, n) for n in range(len(own))] == own


def test_a_turn_is_found_at_once_even_for_one_in_a_billion():
    weights = {1: 999_999_999, 2: 1}
    assert pick(weights, nth_turn(weights, 2, 5)) == 2

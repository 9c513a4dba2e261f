"""Quantiles from counts."""

import random
from bisect import bisect_left

import pytest

from shoal.ipc.reports.histograms import BOUNDS_NS, empty, quantile_ns, since


def counted(*durations_ns):
    counts = empty()
    for duration_ns in durations_ns:
        counts[bisect_left(BOUNDS_NS, duration_ns)] += 1
    return counts


@pytest.mark.parametrize("quantile", [0.01, 0.5, 0.95, 0.999])
def test_an_estimate_lies_in_the_bucket_of_the_true_value(quantile):
    chance = random.Random(1)
    durations_ns = sorted(int(chance.lognormvariate(16, 1.5)) for _ in range(5001))
    true_ns = durations_ns[int(quantile * 5001)]
    estimate_ns = quantile_ns(counted(*durations_ns), quantile)
    assert bisect_left(BOUNDS_NS, estimate_ns) == bisect_left(BOUNDS_NS, true_ns)


def test_nothing_has_no_quantile_and_the_endless_bucket_has_its_lower_bound():
    assert quantile_ns(empty(), 0.5) is None
    assert quantile_ns(counted(10**15), 0.5) == BOUNDS_NS[-1]


def test_a_difference_allows_for_counts_that_began_again():
    assert since(counted(1), counted(1, 10**6)) == counted(10**6)
    assert since(counted(1, 1), counted(10**6)) == counted(10**6)

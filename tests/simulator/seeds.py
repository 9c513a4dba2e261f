"""Which seeds a test runs.

`SHOAL_SEEDS=5000` runs that many seeds in each test, and `SHOAL_SEEDS=417:418` runs seed 417.
"""

import os

import pytest

_SEEDS_IN_A_TEST = 50


def seed_ranges(default):
    seeds = range(*map(int, os.environ.get("SHOAL_SEEDS", str(default)).split(":")))
    chunks = [seeds[at : at + _SEEDS_IN_A_TEST] for at in range(0, len(seeds), _SEEDS_IN_A_TEST)]
    return pytest.mark.parametrize("seeds", chunks, ids=lambda one: f"{one.start}:{one.stop}")

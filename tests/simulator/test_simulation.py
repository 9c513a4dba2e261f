"""Seeded runs of the real core and allocator. `simulation.py` says what each run must show."""

import os
import subprocess
import sys
from collections import Counter

from tests.simulator.faults import all_faults, poison, reloads
from tests.simulator.seeds import seed_ranges
from tests.simulator.simulation import simulate
from tests.support.paths import ROOT


@seed_ranges(100)
def test_no_request_fails_when_reloads_are_the_only_disturbance(seeds):
    for seed in seeds:
        simulate(seed, reloads)


@seed_ranges(50)
def test_only_poison_requests_fail(seeds):
    for seed in seeds:
        simulate(seed, poison)


@seed_ranges(250)
def test_nothing_is_corrupted_lost_or_leaked_under_all_faults(seeds):
    for seed in seeds:
        simulate(seed, all_faults)


def test_runs_with_all_faults_reach_the_paths_that_they_are_meant_to():
    worlds = [simulate(seed, all_faults) for seed in range(60)]
    journal = "\n".join(line for world in worlds for line in world.journal)
    outcomes = sum((world.requests.outcomes for world in worlds), Counter())
    traces = ("singly", "ran longer", "loading took", "keep failing", "updated", "out of time")
    traces += ("its engine exited",)
    assert [trace for trace in traces if trace not in journal] == []
    assert outcomes["succeeded"] > outcomes["UNAVAILABLE"] > outcomes["INTERNAL"] > 0


def test_a_seed_replays_exactly_even_in_another_interpreter():
    digests = [simulate(seed, all_faults).timeline.digest for seed in range(10)]
    script = (
        "from tests.simulator.simulation import simulate\n"
        "from tests.simulator.faults import all_faults\n"
        "print([simulate(seed, all_faults).timeline.digest for seed in range(10)])"
    )
    replayed = subprocess.check_output(
        [sys.executable, "-c", script],
        cwd=ROOT,
        env=os.environ | {"PYTHONHASHSEED": "1"},
        text=True,
    )
    assert replayed.strip() == str(digests)
    assert len(set(digests)) == len(digests)

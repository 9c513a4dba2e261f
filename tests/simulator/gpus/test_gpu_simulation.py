"""Seeded runs on GPUs that fail, with batches sent ahead. `SHOAL_SEEDS` applies here too."""

from collections import Counter

from tests.simulator.gpus.faults import all_faults, faulty
from tests.simulator.gpus.world import GpuWorld
from tests.simulator.policies.faults import harmless
from tests.simulator.seeds import seed_ranges
from tests.simulator.simulation import simulate


@seed_ranges(3)
def test_no_request_fails_or_runs_twice_through_reloads_with_batches_ahead(seeds):
    for seed in seeds:
        simulate(seed, harmless, GpuWorld)


@seed_ranges(8)
def test_a_faulty_device_is_not_used_or_trusted_under_all_faults(seeds):
    for seed in seeds:
        simulate(seed, all_faults, GpuWorld)


@seed_ranges(1)
def test_a_faulty_device_is_not_used_or_trusted_under_load(seeds):
    for seed in seeds:
        simulate(seed, faulty, GpuWorld)


def test_runs_reach_the_paths_that_they_are_meant_to_and_replay_exactly():
    traces = ("is quarantined", "restarting its", "a probe succeeded", "context is lost", "is gone")
    unseen, races_seen = set(traces), Counter()
    for seed in range(28, 128):  # Starting at this seed only saves time.
        world = simulate(seed, faulty, GpuWorld)
        unseen = {one for one in unseen if not any(one in line for line in world.journal)}
        races_seen += world.races_seen
        if not unseen and len(races_seen) == 3:
            break
    assert (unseen, races_seen.keys()) == (
        set(),
        {"ran next batch", "recalled too late", "wrong result"},
    )
    assert simulate(seed, faulty, GpuWorld).timeline.digest == world.timeline.digest

"""Seeded runs with the scheduling policies mixed. `SHOAL_SEEDS` applies here too."""

from collections import Counter

from tests.simulator.faults import all_faults
from tests.simulator.policies.faults import crowded, harmless
from tests.simulator.policies.world import PolicyWorld
from tests.simulator.seeds import seed_ranges
from tests.simulator.simulation import simulate


@seed_ranges(15)
def test_no_policy_fails_a_request_through_reloads_and_stops(seeds):
    for seed in seeds:
        simulate(seed, harmless, PolicyWorld)


@seed_ranges(10)
def test_limits_and_priorities_hold_under_a_backlog(seeds):
    for seed in seeds:
        simulate(seed, crowded, PolicyWorld)


@seed_ranges(20)
def test_no_answer_state_or_resource_is_lost_or_misdirected_under_all_faults(seeds):
    for seed in seeds:
        simulate(seed, all_faults, PolicyWorld)


def test_runs_reach_the_paths_that_they_are_meant_to_and_replay_exactly():
    worlds = [simulate(seed, crowded, PolicyWorld) for seed in range(6)]
    outcomes = sum((world.requests.outcomes for world in worlds), Counter())
    assert outcomes.keys() >= {"hit", "split", "continued", "UNAVAILABLE", "INVALID_ARG"}
    assert any("is wanted again" in line for world in worlds for line in world.journal)
    assert simulate(0, crowded, PolicyWorld).timeline.digest == worlds[0].timeline.digest

"""Seeded runs with ensembles, streams and calls between models. `SHOAL_SEEDS` applies here too."""

from collections import Counter

from msgspec.structs import replace

from tests.simulator.faults import Faults, all_faults
from tests.simulator.pipelines.world import PipelineWorld
from tests.simulator.seeds import seed_ranges
from tests.simulator.simulation import simulate


def harmless(random):
    """Reloads, bad requests and slow clients, but no process fails."""
    return Faults(
        edits=random.choice([0, 4, 12]),
        poison=random.choice([0, 0.2]),
        unread_stream=0.05,
        cycles=random.random() < 0.4,
        stop_under_load=random.random() < 0.2,
    )


def harmful(random):
    """Every kind of fault, with slow clients and cycles of calls as well."""
    return replace(
        all_faults(random), unread_stream=random.choice([0, 0.1]), cycles=random.random() < 0.4
    )


@seed_ranges(50)
def test_only_a_bad_request_or_a_cycle_of_calls_fails_through_reloads_and_stops(seeds):
    for seed in seeds:
        simulate(seed, harmless, PipelineWorld)


@seed_ranges(75)
def test_nothing_is_corrupted_lost_or_leaked_when_any_step_may_die(seeds):
    for seed in seeds:
        simulate(seed, harmful, PipelineWorld)


def test_runs_with_all_faults_reach_the_paths_that_they_are_meant_to_and_replay_exactly():
    worlds = [simulate(seed, harmful, PipelineWorld) for seed in range(20)]
    journal = "\n".join(line for world in worlds for line in world.journal)
    outcomes = sum((world.requests.outcomes for world in worlds), Counter())
    traces = ("deadlock", "sent no response", "did not end a stream", "is unavailable", "singly")
    assert [trace for trace in traces if trace not in journal] == []
    assert outcomes["succeeded"] > outcomes["INTERNAL"] > 0
    for seed in range(3):
        assert (
            simulate(seed, harmful, PipelineWorld).timeline.digest == worlds[seed].timeline.digest
        )

"""For the tests that break a rule of the server on purpose, to see the simulator report it."""

import pytest

from tests.simulator.simulation import simulate
from tests.simulator.timeline import InvariantError


def assert_caught_in(world_kind, message, choose_faults, first_seed=0, seeds=300):
    """Run seeds until a check fails with a message that matches `message`.

    `first_seed` only saves time. If the runs change, a later seed will show the same fault.
    """
    with pytest.raises(InvariantError, match=message):
        for seed in range(first_seed, first_seed + seeds):
            simulate(seed, choose_faults, world_kind)

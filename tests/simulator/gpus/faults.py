"""Chooses the faults for runs with GPUs."""

from msgspec.structs import replace

from tests.simulator import faults
from tests.simulator.policies.faults import crowded


def faulty(random):
    """Little but the devices goes wrong, so that their faults hit many running requests."""
    return _with_faults(random, faults.Faults(edits=random.choice([0, 0, 6]), hang_up=0.1))


def all_faults(random):
    return _with_faults(
        random, random.choice([faults.all_faults, faults.all_faults, crowded])(random)
    )


def _with_faults(random, base):
    def perhaps(amount):
        return amount if random.random() < 0.5 else 0

    return replace(
        base,
        device_faults=random.randint(1, 10),
        monitor_faults=perhaps(random.randint(0, 2)),
        restores=perhaps(random.randint(1, 4)),
        layout_changes=perhaps(random.randint(0, 2)),
        lost_context=perhaps(0.05),
        slow_monitor=perhaps(0.15),
        slow_exit=perhaps(0.7),
    )

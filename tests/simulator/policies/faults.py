"""The faults that the runs with policies draw from, besides `all_faults`."""

from tests.simulator.faults import Faults


def harmless(random):
    """Reloads and bad requests, but no process fails and no limit is reached."""
    return Faults(
        edits=random.choice([1, 4, 12, 25]),
        poison=random.choice([0, 0.2]),
        stop_under_load=random.random() < 0.2,
    )


def crowded(random):
    """Tight limits, so that queues fill up and requests time out."""
    return Faults(tight_limits=True, hang_up=random.choice([0, 0.1]), edits=random.choice([0, 8]))

"""What may go wrong in one run, and functions that choose it at random for each seed."""

from msgspec import Struct


class Faults(Struct, frozen=True, kw_only=True):
    """The faults of one run. With the defaults, nothing goes wrong."""

    # How many times each of these happens in a run.
    edits: int = 0  # The repository is edited, and then reloaded in some way.
    worker_kills: int = 0
    frontend_kills: int = 0
    frontend_stalls: int = 0  # A frontend reads nothing from the scheduler for a while.
    scheduler_kills: int = 0
    interrupts: int = 0  # Ctrl-C is pressed under load. The second fails the requests left.
    device_faults: int = 0
    monitor_faults: int = 0  # The GPU monitor dies, hangs, or gets an error from NVML.
    restores: int = 0  # An operator ends a quarantine, whether or not the device works.
    layout_changes: int = 0  # The GPUs are divided into other MIG slices.

    # The chance of each of these, for one request, batch, load or segment.
    poison: float = 0  # The request makes the model fail it, raise, or crash.
    hang_up: float = 0  # The client disconnects before its answer.
    frontend_timeout: float = 0  # The frontend gives up on the request, and tells only the client.
    overrun: float = 0  # A batch ends around its time limit or never, or `finalize` hangs.
    load_failure: float = 0
    full_device: float = 0  # /dev/shm has no room, though the budget has.
    lost_context: float = 0  # The worker sends `CudaContextLost` in place of `BatchDone`.
    slow_monitor: float = 0  # The GPU monitor takes up to seconds over one action.
    slow_exit: float = 0  # A killed worker lives on for seconds.
    unread_stream: float = 0  # The client reads nothing of its stream, and in the end hangs up.

    cycles: bool = False  # Whether models may call each other in a cycle.
    # Whether the limits on memory, queues, waiting, retries and stopping are low enough to be hit.
    tight_limits: bool = False
    stop_under_load: bool = False  # Whether SIGTERM comes while requests are under way.

    @property
    def harmless(self):
        """Whether every request that is not poison must succeed in spite of these faults."""
        return self == Faults(
            edits=self.edits,
            poison=self.poison,
            unread_stream=self.unread_stream,
            cycles=self.cycles,
            stop_under_load=self.stop_under_load and not self.poison,
        )


def reloads(random):
    return Faults(edits=random.randint(2, 14), stop_under_load=random.random() < 0.3)


def poison(random):
    return Faults(poison=0.05, edits=random.choice([0, 4]))


def all_faults(random):
    """Each fault is left out of some runs, so that the common ones do not mask the rare."""

    def perhaps(amount):
        return amount if random.random() < 0.6 else 0

    return Faults(
        edits=perhaps(random.randint(1, 10)),
        worker_kills=perhaps(random.randint(1, 12)),
        frontend_kills=perhaps(random.randint(1, 3)),
        frontend_stalls=perhaps(random.randint(1, 2)),
        scheduler_kills=perhaps(random.randint(0, 2)),
        poison=perhaps(random.choice([0.05, 0.5])),
        hang_up=perhaps(0.2),
        frontend_timeout=perhaps(0.2),
        overrun=perhaps(0.1),
        load_failure=perhaps(random.choice([0.1, 0.8])),
        full_device=perhaps(0.1),
        tight_limits=random.random() < 0.5,
        stop_under_load=random.random() < 0.1,
        interrupts=random.randint(1, 3) if random.random() < 0.1 else 0,
    )

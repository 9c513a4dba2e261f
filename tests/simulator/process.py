"""What simulated frontends and workers share: how they die."""

from tests.support.core.sources import MS, US


class Process:
    """A simulated process. What it schedules with `later` is skipped once it has exited."""

    def __init__(self, world):
        self.world = world
        self.timeline = world.timeline
        self.alive = True

    def kill(self):
        """SIGKILL takes a while, and until then the process reads, writes and sends as before."""
        self.later(self.timeline.duration(10 * US, 300 * MS), self.exit, "was killed by SIGKILL")

    def later(self, delay_ns, action, *arguments):
        self.timeline.after(delay_ns, lambda: self.alive and action(*arguments))

    def exit(self, how):
        raise NotImplementedError

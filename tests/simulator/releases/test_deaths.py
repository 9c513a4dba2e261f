"""One change at a time, under steady requests, with a process killed at each of its steps."""

import pytest

from shoal.ipc.messages.workers import Loaded, LoadFailed
from shoal.scheduler.core import events
from tests.simulator import simulation
from tests.simulator.faults import Faults
from tests.simulator.releases import world as releases
from tests.simulator.releases.world import FAILS, ReleaseWorld, edition_of
from tests.support.core.sources import MS, SECOND

_STEPS = (events.Scan, events.TakeSnapshot, events.OpenRelease, events.Spawn, events.SaveHistory)
# Two seeds whose repositories have ensembles, callers and canaries. The second has `stop_first`.
PLAIN, STOP_FIRST = 2, 23


class Scheduler(releases.Scheduler):
    """Counts each scan, snapshot, worker start, load, save and rollout step as a step."""

    def _perform(self, effect):
        super()._perform(effect)
        is_rollout_step = isinstance(effect, events.WriteLog) and "rollout" in effect.text
        if isinstance(effect, _STEPS) or is_rollout_step:
            self._world.step()

    def emit(self, event):
        super().emit(event)
        messages = event.frame.messages if isinstance(event, events.Received) else ()
        if any(isinstance(message, Loaded | LoadFailed) for message in messages):
            self._world.step()


class World(ReleaseWorld):
    scheduler_kind = Scheduler
    steps = None
    fatal_step = death = None

    def step(self):
        if self.steps is not None:
            self.steps += 1
            if self.steps == self.fatal_step:
                self.timeline.after(0, self.death, self)

    def kill_newest_worker(self):
        self.workers[-1].kill()

    def editions(self):
        loads = [worker.load for worker in self.workers if worker.load]
        return {edition_of(one.source.fingerprints[one.version]) for one in loads} - {None}


def run_change(seed, change, fatal_step=None, death=None):
    """Make one change, and call `death` at its step number `fatal_step`.

    Return how many steps the change had, and the editions that ran at its end.
    """
    world = World(seed, lambda random: Faults())
    world.timeline.run_for(SECOND)
    world.deploy("")
    world.timeline.run_for(2 * SECOND)
    world.faults = Faults(edits=1)  # Requests now make calls, and streams of any length.
    world.only_harmless_faults = death is None
    world.steps, world.fatal_step, world.death = 0, fatal_step, death
    for number in range(60):
        world.timeline.after(number * 25 * MS, world.call)
    change(world)
    world.timeline.run_for(3 * SECOND)
    assert death or not world.shadowed or "is complete" in world.journal[-1]
    steps, world.steps, editions = world.steps, None, world.editions()
    simulation.finish(world)
    return steps, editions


# Each has its seed, the change, and the edition that must serve afterwards.
CHANGES = {
    "switch": (PLAIN, lambda world: world.deploy(""), 3),
    "failed switch": (PLAIN, lambda world: world.deploy("raises"), 2),
    "stop_first": (STOP_FIRST, lambda world: world.deploy(""), 3),
    "failed stop_first": (STOP_FIRST, lambda world: world.deploy("raises"), 2),
    "rollback": (PLAIN, World.roll_back, 1),
    "rollback under stop_first": (STOP_FIRST, World.roll_back, 1),
    "rollout": (PLAIN, lambda world: world.roll_out(""), 3),
    "shadow": (PLAIN, lambda world: world.roll_out("", shadow=True), 2),
    "bad rollout": (PLAIN, lambda world: world.roll_out(FAILS), 2),
}
DEATHS = (World.kill_worker, World.kill_newest_worker, World.kill_frontend, World.kill_scheduler)


@pytest.mark.parametrize("name", CHANGES)
def test_an_undisturbed_change_ends_on_the_right_edition_and_fails_no_request(name):
    seed, change, edition = CHANGES[name]
    assert run_change(seed, change)[1] == {edition}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGES)
def test_with_a_death_at_each_step_no_request_meets_two_releases_and_nothing_leaks(name):
    seed, change, _ = CHANGES[name]
    steps, _ = run_change(seed, change)
    assert steps > 10
    for step in range(1, steps + 1):
        for death in DEATHS:
            run_change(seed, change, step, death)

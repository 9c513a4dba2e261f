"""The policies' server, on a machine whose GPUs fail."""

from collections import Counter

from msgspec.structs import replace

from shoal.config.devices import DeviceInventory, GpuRules, visible_among
from shoal.config.placement.assign import Neighbours, place
from shoal.ipc.messages.commands import GetGpus, Reload
from shoal.scheduler.core.pools.pool import instances_of
from tests.simulator.gpus.machine import PATIENCE_NS, Machine
from tests.simulator.gpus.repository import Repository
from tests.simulator.gpus.scheduler import Scheduler
from tests.simulator.gpus.worker import Worker
from tests.simulator.policies.world import PolicyWorld
from tests.simulator.story import expect
from tests.support.core.gpu_rig import ACTIONS
from tests.support.core.sources import MS, SECOND, US


class GpuWorld(PolicyWorld):
    repository_kind = Repository
    scheduler_kind = Scheduler
    worker_kind = Worker

    def __init__(self, seed, climate):
        super().__init__(seed, climate)
        self.machine = Machine(self.timeline)
        self.sights = Counter()  # Of the races that a run is meant to reach.

    @property
    def monitor(self):
        monitor = self.scheduler.monitor
        return monitor if monitor and monitor.alive else None

    @property
    def peers(self):
        return [*super().peers, *filter(None, [self.monitor])]

    def instances_of(self, source):
        devices = tuple(self.machine.devices)
        inventory = DeviceInventory(devices, visible_among(devices, None))
        return place(source, inventory, self.limits.gpus, Neighbours()).instances

    def other_mishaps(self):
        return (
            (self.fault, self.weather.device_faults),
            (self.harm_monitor, self.weather.monitor_mishaps),
            (self.restore, self.weather.restores),
            (self.change_layout, self.weather.layout_changes),
        )

    def fault(self):
        uuid = self.random.choice(self.machine.devices).uuid
        kind = self.random.choice(["xid43", "xid31", "remap", "xid79", "lost"])
        self.note(f"* {uuid} has {kind}")
        if kind == "lost":
            self.machine.sicken(uuid, self.timeline.duration(10 * MS, 10 * SECOND))
        if self.monitor:
            self.monitor.report(uuid, kind)

    def harm_monitor(self):
        if monitor := self.monitor:
            harm = self.random.choice(["is killed", "hangs", "has a problem"])
            self.note(f"* the monitor {harm}")
            if harm == "is killed":
                monitor.kill()
            elif harm == "hangs":
                monitor.hung = True
            else:
                monitor.problem = "NVML cannot say"
                monitor.later(self.timeline.duration(US, 2 * SECOND), monitor.kill)

    def restore(self):
        name = self.random.choice(["all", *(one.uuid for one in self.machine.devices)])
        self.note(f"* an operator restores {name}")
        self.scheduler.ask(GetGpus(name))

    def change_layout(self):
        self.machine.rearrange()
        self.note(f"* the layout is now {[one.uuid for one in self.machine.devices]}")
        if self.timeline.chance(0.5):
            self.scheduler.ask(Reload())

    def hint(self):
        """No reload may be needed, except by a model whose device is gone."""
        super().hint()
        self.machine.heal()
        expect(self, lambda: not (self.monitor and self.monitor.delayed), "the monitor is stuck")
        self.timeline.run_for(100 * MS)  # For its last words to arrive.
        expect(self, self._is_watched, "the monitor did not come back")
        if not self.limits.gpus.probe_ns:
            self.scheduler.ask(GetGpus("all"))
        expect(self, self._is_well, "a device or a model stayed out after the faults had stopped")

    def _is_watched(self):
        inventory = self.scheduler.core.parts.devices.inventory
        current = list(inventory.devices) == self.machine.devices and not inventory.problem
        return current and self.monitor and not self.monitor.hung

    def _is_well(self):
        parts = self.scheduler.core.parts
        troubles = [
            generation.unavailable_reason
            for model in parts.models.values()
            for generation in model.serving.values()
            if instances_of([generation])
            if all(
                self.machine.works(one)
                for i in instances_of([generation])
                for one in i.spec.devices
            )
        ]
        return not any([*troubles, *(one.quarantine for one in parts.devices.report().devices)])

    def _choose_limits(self):
        limits, choice = super()._choose_limits(), self.random.choice
        probe_ns = choice([0, 20 * MS, 300 * MS])
        return replace(
            limits,
            shm_budget_bytes=2 * limits.shm_budget_bytes,
            resources=choice([None, limits.resources]),  # A claim keeps batches from going ahead.
            gpus=GpuRules(
                monitored=True, actions=ACTIONS, probe_ns=probe_ns, monitor_timeout_ns=PATIENCE_NS
            ),
        )

"""Each device's health, and the instances that are pinned to it.

A fault or a quarantine of a GPU is one of all its slices too.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Final

from msgspec import Struct

from shoal.config.devices import DeviceInventory, FaultAction, GpuDevice, GpuRules, visible_among
from shoal.errors import Code, ShoalError, quote
from shoal.ipc.messages.gpu_monitor import DeviceFault, DeviceProbed, DevicesListed
from shoal.ipc.reports.devices import DeviceReading, DeviceReport, GpuReport, PinnedInstance
from shoal.scheduler.core.gpus.monitor import MonitorLink
from shoal.scheduler.core.gpus.user import DeviceUser
from shoal.scheduler.core.gpus.xid_attribution import XidAttribution
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.peers import PeerTable
from shoal.scheduler.core.timers import NEVER, SECOND_NS, Timers

# A device that fails again within this time of its return waits twice as long for its next probe,
# and no device waits longer than this, unless the first wait is longer.
RELAPSE_NS: Final = 600 * SECOND_NS
ECHO_NS: Final = SECOND_NS  # For this long after a worker has lost its context, an Xid is its own.


class _Quarantine(Struct):
    reason: str
    interval_ns: int
    probe_ns: int
    probing: bool = False  # Only a probe that was asked for since the last fault can end it.


class DeviceHealth:
    def __init__(self, rules: GpuRules, timers: Timers, outbox: Outbox, peers: PeerTable) -> None:
        self._monitor = MonitorLink(self, rules, timers, outbox, peers)
        self._peers = peers
        self._rules = rules
        self._timers = timers
        self._outbox = outbox
        self._devices: dict[str, GpuDevice] = {}
        self._readings: dict[str, DeviceReading] = {}
        self._instances: dict[DeviceUser, None] = {}
        self._quarantines: dict[str, _Quarantine] = {}
        self._returns: dict[str, tuple[int, int]] = {}  # When each last did, and its interval then.
        self._faults: defaultdict[str, Counter[str]] = defaultdict(Counter)

    @property
    def inventory(self) -> DeviceInventory:
        devices = tuple(self._devices.values())
        problem = self._monitor.problem
        if self._rules.monitored and not (problem or devices or self._monitor.answering):
            problem = "NVML has not answered"
        return DeviceInventory(devices, visible_among(devices, self._rules.visible), problem)

    def add(self, instance: DeviceUser) -> None:
        self._instances[instance] = None

    def forget(self, instance: DeviceUser) -> None:
        self._instances.pop(instance, None)

    def after_fresh_listing(self, then: Callable[[], None]) -> None:
        self._monitor.after_survey(then)

    def error_on(self, devices: Iterable[GpuDevice]) -> str | None:
        """Why no worker may run on these at present, if so."""
        for device in devices:
            if reason := self._quarantine_of(device):
                return f"{device.uuid} is quarantined: {reason}"
            present = self._devices.get(device.uuid)
            if present is None or present.mig_enabled:
                return f"the MIG layout has changed, and {device.uuid} is gone: reload the models"
        return None

    def surveyed(self, survey: DevicesListed) -> None:
        self._readings = survey.readings
        devices = {device.uuid: device for device in survey.devices}
        if devices == self._devices:
            return
        if self._devices:
            self._outbox.warning(
                "the GPUs or their MIG layout have changed; a reload will use them"
            )
        self._devices = devices
        for records in (self._quarantines, self._returns, self._faults):
            for uuid in records.keys() - devices.keys():
                del records[uuid]
        self._review()

    def fault(self, fault: DeviceFault) -> None:
        if fault.uuid not in self._devices:
            return
        self._faults[fault.uuid][fault.kind] += 1
        action, text = self._rules.action_for(fault.kind), f"{fault.uuid}: {fault.text}"
        if action is FaultAction.QUARANTINE:
            self._quarantine(fault.uuid, fault.text)
        elif action is FaultAction.RESTART:
            self._restart(fault, text)
        elif (times := self._faults[fault.uuid][fault.kind]).bit_count() == 1:  # Storms are common.
            self._outbox.warning(text if times == 1 else f"{text} ({times} times so far)")

    def suspect(self, devices: Iterable[GpuDevice]) -> None:
        """A worker on them has failed. That may be a request's doing, so a probe decides."""
        for device in devices:
            if not self.error_on([device]):
                self._monitor.probe(device.uuid)

    def probed(self, result: DeviceProbed) -> None:
        quarantine = self._quarantines.get(result.uuid)
        if quarantine is None:
            if result.device_error and result.conclusive:
                self.fault(
                    DeviceFault(result.uuid, "probe", f"a probe failed: {result.device_error}")
                )
        elif result.device_error:
            self._outbox.warning(f"{result.uuid} stays in quarantine: {result.device_error}")
        elif quarantine.probing:
            self._release(result.uuid, "a probe succeeded")

    def restore(self, name: str) -> None:
        """`name` is a UUID, the start of one, a number as in `gpus`, or `all`."""
        visible = self.inventory.visible
        named = [one.uuid for one in self._devices.values() if name and one.uuid.startswith(name)]
        named = named or [one.uuid for index, one in enumerate(visible) if str(index) == name]
        if name != "all" and len(named) != 1:
            raise ShoalError(
                f"{quote(name)} names {len(named)} devices; see `shoal gpus`", Code.NOT_FOUND
            )
        parent = "" if name == "all" else self._devices[named[0]].parent
        if parent in self._quarantines:
            raise ShoalError(f"its whole GPU is quarantined: restore {parent}")
        for uuid in list(self._quarantines):
            if name == "all" or named[0] in (uuid, self._devices[uuid].parent):
                self._release(uuid, "an operator restored it")

    def report(self) -> GpuReport:
        inventory = self.inventory
        ordinals = {device.uuid: index for index, device in enumerate(inventory.visible)}
        readings = {} if inventory.problem else self._readings
        pins: defaultdict[str, list[PinnedInstance]] = defaultdict(list)
        # By name, and not by whose snapshot was ready first.
        for instance in sorted(self._instances, key=lambda one: one.model):
            spec = instance.spec
            pin = PinnedInstance(
                instance.model, instance.version, spec.name, instance.working, spec.exclusive
            )
            for device in spec.devices:
                pins[device.uuid].append(pin)
        devices = [
            DeviceReport(
                device,
                ordinals.get(uuid, ordinals.get(device.parent)),
                readings.get(uuid, DeviceReading()),
                self._quarantine_of(device),
                dict(self._faults.get(uuid, {})),
                pins[uuid],
            )
            for uuid, device in self._devices.items()
        ]
        return GpuReport(devices, self._rules.monitored, inventory.problem)

    def advance(self, now_ns: int) -> None:
        for uuid, quarantine in self._quarantines.items():
            if now_ns >= quarantine.probe_ns:
                quarantine.probing, quarantine.probe_ns = True, now_ns + quarantine.interval_ns
                self._monitor.probe(uuid)
            self._timers.wake_at(self, quarantine.probe_ns)

    def _restart(self, fault: DeviceFault, text: str) -> None:
        instances, is_xid = self._pinned_to(fault.uuid), fault.kind.startswith("xid")
        if is_xid and any(
            one.context_lost_ns + ECHO_NS >= self._timers.now_ns for one in instances
        ):
            return
        serving = [one for one in instances if one.serving]
        if is_xid and any(one.has_work for one in serving):
            # One error often raises several Xids, so an inquest may be open already.
            if unheard := [one for one in serving if self._peers.get(one.peer) is one]:
                XidAttribution(text, unheard, self._timers, self._outbox, self._peers)
            instances = [one for one in instances if one.has_batch and not one.serving]
        else:
            self._outbox.error(f"{text}; restarting its workers")
        for instance in instances:
            instance.evict(text)

    def _quarantine(self, uuid: str, reason: str) -> None:
        now_ns, interval_ns = self._timers.now_ns, self._rules.probe_ns
        if earlier := self._quarantines.get(uuid):
            reason, interval_ns = earlier.reason, earlier.interval_ns
        else:
            self._outbox.error(f"{uuid} is quarantined: {reason}")
            returned_ns, last_interval_ns = self._returns.get(uuid, (-NEVER, 0))
            if now_ns - returned_ns < RELAPSE_NS:
                interval_ns = max(min(2 * last_interval_ns, RELAPSE_NS), interval_ns)
        probe_ns = now_ns + interval_ns if interval_ns else NEVER
        self._quarantines[uuid] = _Quarantine(reason, interval_ns, probe_ns)
        self._timers.wake(self)
        self._review()

    def _release(self, uuid: str, why: str) -> None:
        self._returns[uuid] = self._timers.now_ns, self._quarantines.pop(uuid).interval_ns
        self._outbox.info(f"{uuid} is out of quarantine: {why}")
        self._review()

    def _review(self) -> None:
        for instance in list(self._instances):
            instance.set_device_error(self.error_on(instance.spec.devices))

    def _quarantine_of(self, device: GpuDevice) -> str:
        quarantine = self._quarantines.get(device.uuid) or self._quarantines.get(device.parent)
        return quarantine.reason if quarantine else ""

    def _pinned_to(self, uuid: str) -> list[DeviceUser]:
        return [
            instance
            for instance in self._instances
            if any(uuid in (device.uuid, device.parent) for device in instance.spec.devices)
        ]

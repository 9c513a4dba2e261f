"""The monitor's loop. One thread makes every NVML call, so any that hangs stops the heartbeat."""

import os
import select
import time
from typing import Final

from msgspec.structs import replace

from shoal.config.devices import DeviceInventory, FaultAction, GpuRules, visible_among
from shoal.config.server.gpu_faults import actions
from shoal.config.server.settings import Settings
from shoal.ipc.channel import Channel
from shoal.ipc.messages.frame import Frame, Message
from shoal.ipc.messages.gpu_monitor import DeviceFault, ListDevices, ProbeDevice
from shoal.ipc.messages.workers import LoggingChanged
from shoal.log.logs import change_logging
from shoal.workers.gpu_monitor.events import Events
from shoal.workers.gpu_monitor.probes import Probes
from shoal.workers.gpu_monitor.surveyor import Surveyor

TURN_S: Final = 0.02  # NVML's events have no descriptor, so the scheduler is heard between waits.
PROBE_GAP_S: Final = 5.0  # Between two probes of one device, unless --gpu-probe-secs is less.
PROBE_TIMEOUTS: Final = 4  # A probe's time limit, in multiples of --gpu-timeout-secs.
_HEARTBEATS: Final = 3  # Within one --gpu-timeout-secs.
_EARLY_SURVEY_GAP_S: Final = 1.0  # Between surveys that only a failed wait for events calls for.


class Monitor:
    def __init__(self, settings: Settings, channel: Channel) -> None:
        self._channel = channel
        self._readable = select.poll()
        self._readable.register(channel.reading, select.POLLIN)
        self._rules = GpuRules(actions=actions(settings.gpu_health))
        self._interval_s = min(
            settings.metrics_interval_ms / 1000, settings.gpu_timeout_secs / _HEARTBEATS
        )
        self._settings = settings
        self._surveyor = Surveyor(settings)
        self._events = Events()
        self._probes = Probes(
            min(settings.gpu_probe_secs or PROBE_GAP_S, PROBE_GAP_S),
            PROBE_TIMEOUTS * settings.gpu_timeout_secs,
        )
        self._outgoing: list[Message] = []
        self._surveyed_s = 0.0
        self._early_s = 0.0

    def run(self) -> None:
        """Raises `ChannelClosedError` when the scheduler has gone."""
        while not (orders := self._receive(None)):
            pass
        assert isinstance(orders[0], ListDevices)
        self._surveyor = Surveyor(self._settings, orders[0].known)
        while True:
            self._obey(orders)
            self._flush()
            limit_s = min(max(self._surveyed_s + self._interval_s - time.monotonic(), 0), TURN_S)
            ends_s = time.monotonic() + limit_s
            self._hear_events(limit_s)
            self._flush()
            # NVML's wait may end early, or not be there at all.
            orders = self._receive(max(ends_s - time.monotonic(), 0))

    def _obey(self, orders: list[Message]) -> None:
        tickets = [order.ticket for order in orders if isinstance(order, ListDevices)]
        for order in orders:
            if isinstance(order, ProbeDevice):
                self._probes.ask(order.uuid)
            elif isinstance(order, LoggingChanged):
                change_logging(order.change)
        due = self._probes.due()
        if any(self._is_lost(uuid) for uuid in due):
            self._restart_nvml()  # It does not find a GPU again by itself.
        now_s = time.monotonic()
        early = self._events.broken and now_s >= self._early_s
        if early:
            self._early_s = now_s + _EARLY_SURVEY_GAP_S
        if tickets or due or early or now_s >= self._surveyed_s + self._interval_s:
            self._survey(tickets)
        for uuid in due:
            self._begin_probe(uuid)
        self._outgoing += self._probes.collect()

    def _survey(self, tickets: list[int]) -> None:
        surveyor = self._surveyor
        survey = surveyor.survey()
        self._outgoing += [replace(survey, ticket=ticket) for ticket in tickets or [0]]
        self._report(surveyor.faults)
        surveyor.faults.clear()
        if survey.problem:
            self._restart_nvml()
        else:
            self._events.watch(surveyor.gpus.values())
        self._surveyed_s = time.monotonic()

    def _hear_events(self, limit_s: float) -> None:
        xids = self._events.wait(limit_s)
        if not all(xid.faults() for xid in xids):
            self._survey([])  # The slice may be new.
        self._report([fault for xid in xids for fault in xid.faults()])

    def _report(self, faults: list[DeviceFault]) -> None:
        self._outgoing += faults
        for fault in faults:
            if self._quarantines(fault.kind):
                self._probes.outdate(fault.uuid)

    def _begin_probe(self, uuid: str) -> None:
        devices = self._surveyor.devices
        device = next((one for one in devices if one.uuid == uuid), None)
        if device is None:
            self._probes.begin(uuid, [], "NVML does not list it")
            return
        # A condition that is only to be logged must not become a quarantine by way of a probe.
        lasting = self._surveyor.gpus[device.parent or uuid].symptoms.lasting
        if objections := [text for kind, text in lasting.items() if self._quarantines(kind)]:
            self._probes.begin(uuid, [], "; ".join(objections))
            return
        # No context is made on a device that may be someone else's.
        inventory = DeviceInventory(tuple(devices))
        visible = visible_among(devices, os.environ.get("CUDA_VISIBLE_DEVICES"))
        ours = [one for seen in visible for one in inventory.usable(seen)]
        self._probes.begin(uuid, [one.uuid for one in ours if uuid in (one.uuid, one.parent)])

    def _quarantines(self, kind: str) -> bool:
        return self._rules.action_for(kind) is FaultAction.QUARANTINE

    def _is_lost(self, uuid: str) -> bool:
        gpu = self._surveyor.gpus.get(uuid)
        return gpu is not None and "lost" in gpu.symptoms.lasting

    def _restart_nvml(self) -> None:
        self._events.close()
        self._surveyor.stop()

    def _receive(self, limit_s: float | None) -> list[Message]:
        if not self._readable.poll(None if limit_s is None else limit_s * 1000):
            return []
        return [message for frame in self._channel.receive() or () for message in frame.messages]

    def _flush(self) -> None:
        if self._outgoing:
            self._channel.send(Frame(self._outgoing, []))
            self._outgoing = []

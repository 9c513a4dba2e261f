"""The core's stand-in for the GPU monitor, which it keeps running and never waits long for."""

from collections.abc import Callable
from itertools import count
from typing import Final, Protocol

from shoal.config.devices import DeviceInventory, GpuRules
from shoal.ipc.messages.frame import Message
from shoal.ipc.messages.gpu_monitor import (
    DeviceFault,
    DeviceProbed,
    DevicesListed,
    ListDevices,
    ProbeDevice,
)
from shoal.scheduler.core.events import Exited, Kill, SpawnMonitor
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.peers import PeerTable
from shoal.scheduler.core.timers import NEVER, SECOND_NS, Timers

# How long a reload waits for a fresh survey before it makes do with the last.
RESURVEY_LIMIT_NS: Final = 2 * SECOND_NS
_FIRST_RESTART_NS: Final = SECOND_NS
_LONGEST_RESTART_NS: Final = 60 * SECOND_NS


class MonitorListener(Protocol):
    """`DeviceHealth`, which acts on what the monitor reports."""

    @property
    def inventory(self) -> DeviceInventory: ...

    def surveyed(self, survey: DevicesListed) -> None: ...

    def fault(self, fault: DeviceFault) -> None: ...

    def probed(self, result: DeviceProbed) -> None: ...


class MonitorLink:
    """Its surveys are its heartbeat. One that is stuck in NVML is killed, and then replaced."""

    def __init__(
        self,
        devices: MonitorListener,
        rules: GpuRules,
        timers: Timers,
        outbox: Outbox,
        peers: PeerTable,
    ) -> None:
        self.problem = ""
        self._devices = devices
        self._peers = peers
        self._timers = timers
        self._outbox = outbox
        self._patience_ns = rules.monitor_timeout_ns
        self._peer = 0
        self._heard_once = False
        self._deadline_ns = 0 if rules.monitored else NEVER
        self._restart_ns = _FIRST_RESTART_NS
        self._tickets = count(1)
        self._waiting: dict[int, tuple[int, Callable[[], None]]] = {}  # With a deadline for each.
        self._timers.wake(self)

    @property
    def answering(self) -> bool:
        return bool(self._peer) and self._deadline_ns != NEVER

    def after_survey(self, then: Callable[[], None]) -> None:
        if not self.answering:
            then()
            return
        ticket = next(self._tickets)
        limit_ns = RESURVEY_LIMIT_NS if self._heard_once or self.problem else self._patience_ns
        self._waiting[ticket] = self._timers.now_ns + limit_ns, then
        self._outbox.send(self._peer, ListDevices(ticket))
        self._timers.wake(self)

    def probe(self, uuid: str) -> None:
        if self.answering:
            self._outbox.send(self._peer, ProbeDevice(uuid))

    def receive(self, messages: list[Message]) -> None:
        for message in messages:
            if isinstance(message, DevicesListed):
                self._surveyed(message)
            elif isinstance(message, DeviceFault):
                self._devices.fault(message)
            elif isinstance(message, DeviceProbed):
                self._devices.probed(message)

    def exited(self, event: Exited) -> None:
        if self.answering:
            self._complain(f"the GPU monitor {event.how}")
        self._peer = 0
        self._deadline_ns = self._timers.now_ns + self._restart_ns
        self._restart_ns = min(2 * self._restart_ns, _LONGEST_RESTART_NS)
        self._timers.wake(self)

    def advance(self, now_ns: int) -> None:
        if now_ns >= self._deadline_ns and self._peer:
            self._deadline_ns = NEVER
            self._complain(f"NVML has not answered for {self._patience_ns / SECOND_NS:g} s")
            self._outbox.do(Kill(self._peer))
        elif now_ns >= self._deadline_ns:
            self._peer = self._peers.add_child(self)
            self._deadline_ns = now_ns + self._patience_ns
            self._outbox.do(SpawnMonitor(self._peer))
            self._outbox.send(self._peer, ListDevices(0, list(self._devices.inventory.devices)))
        for ticket, (deadline_ns, _) in list(self._waiting.items()):
            if now_ns >= deadline_ns or not self.answering:
                self._waiting.pop(ticket)[1]()
        deadlines = [deadline_ns for deadline_ns, _ in self._waiting.values()]
        self._timers.wake_at(self, min([self._deadline_ns, *deadlines]))

    def _surveyed(self, survey: DevicesListed) -> None:
        if not self.answering:
            return
        self._heard_once = True
        self._deadline_ns = self._timers.now_ns + self._patience_ns
        self._restart_ns = _FIRST_RESTART_NS
        if survey.problem:
            self._complain(survey.problem)
        else:
            if self.problem:
                self._outbox.info("NVML answers again")
            self.problem = ""
            self._devices.surveyed(survey)
        if waiter := self._waiting.pop(survey.ticket, None):
            waiter[1]()

    def _complain(self, problem: str) -> None:
        if problem != self.problem:
            self._outbox.warning(f"{problem}; serving goes on, with no watch on the GPUs' health")
        self.problem = problem

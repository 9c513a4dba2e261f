"""Two GPUs whose layout and health change, and the monitor that watches them."""

from shoal.config.devices import GpuDevice
from shoal.ipc.messages.frame import Frame
from shoal.ipc.messages.gpu_monitor import (
    DeviceFault,
    DeviceProbed,
    DevicesListed,
    ListDevices,
    ProbeDevice,
)
from tests.simulator.process import Process
from tests.support.core.sources import MS, SECOND, US

PROFILE = "1g.10gb"
HEARTBEAT_NS = 2 * SECOND
PATIENCE_NS = 5 * SECOND


class Machine:
    """GPU 1 always has a slice, so every model has somewhere to go."""

    def __init__(self, timeline):
        self._timeline = timeline
        self._ill_until_ns = {}
        self.rearrange()

    def rearrange(self):
        """A slice that was there before may come back."""
        random = self._timeline.random
        self.devices = []
        for index, count in enumerate([random.choice([0, 0, 0, 1]), random.randint(1, 2)]):
            gpu = GpuDevice(f"GPU-{index}", index, mig_enabled=count > 0)
            self.devices.append(gpu)
            for letter in sorted(random.sample("abc", count)):
                uuid = f"MIG-{index}{letter}"
                self.devices.append(GpuDevice(uuid, index, parent=gpu.uuid, profile=PROFILE))

    def sicken(self, uuid, duration_ns):
        self._ill_until_ns[uuid] = self._timeline.now_ns + duration_ns

    def heal(self):
        self._ill_until_ns.clear()

    def is_ill(self, uuid):
        return self._timeline.now_ns < self._ill_until_ns.get(uuid, 0)

    def works(self, device):
        return device in self.devices and not any(map(self.is_ill, (device.uuid, device.parent)))


class Monitor(Process):
    def __init__(self, world):
        super().__init__(world)
        self.hung = False
        self.problem = ""
        self.delayed = 0  # How many things it has yet to do.
        self._machine = world.machine
        self._connection = None

    def start(self, connection):
        self._connection = connection
        self._in_a_while(self._beat)
        for device in self._machine.devices:
            if self._machine.is_ill(device.uuid):
                self.report(device.uuid, "lost")

    def report(self, uuid, kind):
        self._in_a_while(self._send, DeviceFault(uuid, kind, f"it had {kind}"))

    def receive(self, frame):
        for message in frame.messages:
            match message:
                case ListDevices(ticket):
                    self._in_a_while(self._survey, ticket)
                case ProbeDevice(uuid):
                    self._in_a_while(self._probe, uuid)

    def scheduler_lost(self):
        self.kill()

    def exit(self, how):
        self.alive = False
        self._connection.outbound.end(how)

    def _beat(self):
        self._survey(0)
        self.later(HEARTBEAT_NS, self._beat)

    def _survey(self, ticket):
        devices = [] if self.problem else self._machine.devices
        self._send(DevicesListed(ticket, devices, {}, self.problem))

    def _probe(self, uuid):
        """What it finds may be out of date by the time that it says so."""
        machine = self._machine
        well = any(one.uuid == uuid and machine.works(one) for one in machine.devices)
        result = DeviceProbed(uuid, "" if well else "it is ill", self.timeline.chance(0.8))
        self._in_a_while(self._send, result)

    def _in_a_while(self, action, *arguments):
        slow = self.timeline.chance(self.world.weather.slow_monitor)
        bounds_ns = (100 * MS, 6 * SECOND) if slow else (100 * US, 10 * MS)
        self.delayed += 1
        self.later(self.timeline.duration(*bounds_ns), self._do, action, arguments)

    def _do(self, action, arguments):
        self.delayed -= 1
        action(*arguments)

    def _send(self, message):
        if not self.hung:
            self._connection.outbound.send(Frame([message], []))

"""Runs a real GPU monitor process on fake GPUs, with the test in the scheduler's place."""

import os
import select
import signal
import socket
import subprocess
import sys
import time
from itertools import count

import msgspec

from shoal.config.server.settings import Settings
from shoal.ipc.lifeline import INHERITANCE_VARIABLE, Inheritance
from shoal.ipc.memory_socket import offer_channel
from shoal.ipc.messages.frame import Frame
from shoal.ipc.messages.gpu_monitor import (
    DeviceFault,
    DeviceProbed,
    DevicesListed,
    ListDevices,
    ProbeDevice,
)
from tests.support.server import LIMIT_S

# Unless a test says otherwise, the monitor lists devices only when asked, and probes at once.
_QUIET = {"metrics_interval_ms": 1e6, "gpu_timeout_secs": 1e3, "gpu_probe_secs": 1e-3}


class MonitorRig:
    """The scheduler's end of a monitor's channel. `first` is the first list of devices."""

    def __init__(self, gpus, known=(), env=None, **settings):
        self.received = []
        self._tickets = count(1)
        reading, self._lifeline = os.pipe()
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        sockets = {"scheduler": theirs.fileno(), "stacks": 2, "log": 2}
        bequest = msgspec.json.encode(Inheritance(Settings(**_QUIET | settings), reading, sockets))
        inherited = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "shoal.workers.gpu_monitor", "monitor"],
            env={**inherited, **gpus.env, **(env or {}), INHERITANCE_VARIABLE: bequest.decode()},
            pass_fds=[reading, theirs.fileno()],
            start_new_session=True,
        )
        theirs.close()
        os.close(reading)
        self._channel = offer_channel(self._socket)
        self.send(ListDevices(0, list(known)))

    def __enter__(self):
        self.first = self.take(DevicesListed)
        return self

    def __exit__(self, *exception):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        os.close(self._lifeline)
        self._channel.close()
        self._socket.close()

    def send(self, *messages):
        self._channel.send(Frame(list(messages), []))

    def take(self, kind, /, **fields):
        """Wait for the first message of this kind with these fields, which may have arrived
        already.
        """
        deadline_s = time.monotonic() + LIMIT_S
        while True:
            for message in self.received:
                if type(message) is kind and all(getattr(message, k) == fields[k] for k in fields):
                    self.received.remove(message)
                    return message
            left_s = max(deadline_s - time.monotonic(), 0)
            assert left_s and select.select([self._channel.reading], [], [], left_s)[0], (
                self.received
            )
            for frame in self._channel.receive() or ():
                self.received += frame.messages

    def list_devices(self):
        ticket = next(self._tickets)
        self.send(ListDevices(ticket))
        return self.take(DevicesListed, ticket=ticket)

    def faults(self):
        """Have the devices listed, and return the UUID and kind of each new fault."""
        self.list_devices()
        faults = [one for one in self.received if type(one) is DeviceFault]
        self.received = [one for one in self.received if type(one) is not DeviceFault]
        return [(one.uuid, one.kind) for one in faults]

    def probe(self, uuid):
        self.send(ProbeDevice(uuid))
        answer = self.take(DeviceProbed, uuid=uuid)
        return answer.device_error, answer.conclusive

"""What `shoal serve` tells systemd. tests/system/fleet runs the units under the real systemd."""

import signal
import socket
import uuid
from contextlib import closing

import pytest

from shoal.linux.systemd import Notifier
from shoal.scheduler.core.condition import Condition
from shoal.scheduler.shell.health.systemd_reporter import summary
from tests.support.server import LIMIT_S, Server, wait_for

CONFIG = """backend: "python"
input { name: "x" data_type: TYPE_FP32 dims: [1] }
output { name: "y" data_type: TYPE_FP32 dims: [1] }
instance_group { kind: KIND_CPU }
"""
SOURCE = """
import pathlib, time

class TritonPythonModel:
    def initialize(self, args):
        while not pathlib.Path({gate!r}).exists():
            time.sleep(0.01)

    def execute(self, requests):
        pass
"""


class Manager:
    """Stands in for systemd's end of the notification socket."""

    def __init__(self):
        self.address = f"@shoal-test-{uuid.uuid4()}"
        self.sock = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.sock.bind(self.address.replace("@", "\0"))
        self.sock.settimeout(LIMIT_S)

    def until(self, start):
        """Read messages until a line begins with `start`, and return all their lines."""
        lines = []
        while not any(line.startswith(start) for line in lines):
            lines += self.sock.recv(4096).decode().split("\n")
        return lines


@pytest.fixture
def manager():
    manager = Manager()
    with manager.sock:
        yield manager


def write_model(tmp_path, source):
    folder = tmp_path / "models/gated"
    (folder / "1").mkdir(parents=True, exist_ok=True)
    (folder / "config.pbtxt").write_text(CONFIG)
    (folder / "1/model.py").write_text(source)
    return folder.parent


def test_notifications_follow_a_servers_life(tmp_path, manager):
    gate = tmp_path / "gate"
    repository = write_model(tmp_path, SOURCE.format(gate=str(gate)))
    env = {"NOTIFY_SOCKET": manager.address, "WATCHDOG_USEC": "400000"}
    env |= {"LISTEN_PID": "1", "LISTEN_FDS": "2"}  # These sockets are meant for another process.
    with closing(Server(repository, env=env)) as server:
        lines = manager.until("STATUS=Starting: 0 models ready; loading: gated")
        server.process.send_signal(signal.SIGHUP)
        lines += manager.until("EXTEND_TIMEOUT_USEC=") + manager.until("WATCHDOG=1")
        wait_for(server.frontends, "Gunicorn")
        assert not {"READY=1", "RELOADING=1"} & set(lines)
        assert all(not env.keys() & child.environ().keys() for child in server.descendants())
        gate.touch()
        assert "READY=1" in manager.until("STATUS=Serving: 1 model ready")

        write_model(tmp_path, "(")
        server.process.send_signal(signal.SIGHUP)
        manager.until("RELOADING=1")
        assert "STATUS=Serving: 1 model ready; failed to load: gated" in manager.until("READY=1")

        server.process.terminate()
        assert "EXTEND_TIMEOUT_USEC=35000000" in manager.until("STOPPING=1")
        assert server.process.wait(LIMIT_S) == 0


def test_a_failed_start_is_never_ready(tmp_path, manager):
    repository = write_model(tmp_path, "")
    (repository / "gated/config.pbtxt").write_text("(")
    env = {"NOTIFY_SOCKET": manager.address}
    with closing(Server(repository, command="scheduler", env=env)) as server:
        lines = manager.until("STATUS=Failed: cannot load model 'gated'")
        assert server.process.wait(LIMIT_S) == 1
        Notifier(manager.address).send("END=1")
        assert "READY=1" not in lines + manager.until("END=1")


def test_a_name_cannot_forge_a_line(manager):
    condition = Condition(unavailable=["a\nREADY=1", "b", "c", "d", "e"], quarantined=["GPU-1"])
    Notifier(manager.address).send(f"STATUS={summary(condition)}")
    assert manager.until("STATUS=") == [
        r"STATUS=0 models ready; unavailable: a\nREADY=1, b, c and 2 more; quarantined: GPU-1"
    ]

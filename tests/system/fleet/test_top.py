"""`shoal top` on a terminal, while its server comes and goes."""

import os
import pty
import select
import signal
import subprocess
import termios
from contextlib import contextmanager

import psutil
import pytest

from tests.support.clients.agent import agent_reply, free_ports
from tests.support.server import LIMIT_S, SHOAL, Server, wait_for
from tests.support.servers.action_models import Repository

pytestmark = pytest.mark.fleet

LEAVE_SCREEN = "\x1b[?1049l"


class Terminal:
    def __init__(self, process, master):
        self.process, self.master = process, master

    def expect(self, text):
        """Read on until `text` has been drawn."""
        seen = bytearray()

        def drawn():
            while select.select([self.master], [], [], 0)[0]:
                seen.extend(os.read(self.master, 65536))
            return text.encode() in seen

        wait_for(drawn, f"{text!r} on the screen", limit_s=20)


@contextmanager
def top(folder):
    """Run `shoal top` on a terminal. It must exit with 0, and leave the terminal as it was."""
    master, slave = pty.openpty()
    modes = termios.tcgetattr(slave)
    argv = ["setsid", "--ctty", *SHOAL, "top", f"--runtime-dir={folder}", "--interval-secs=0.1"]
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "LINES": "24"}
    process = subprocess.Popen(argv, stdin=slave, stdout=slave, stderr=slave, env=env)
    try:
        terminal = Terminal(process, master)
        yield terminal
        terminal.expect(LEAVE_SCREEN)
        assert process.wait(LIMIT_S) == 0
        assert termios.tcgetattr(slave) == modes
    finally:
        process.kill()
        process.wait()
        os.close(master)
        os.close(slave)


@pytest.mark.parametrize("key", [b"q", b"\x03", None], ids=["q", "Ctrl-C", "SIGTERM"])
def test_top_ends_and_restores_the_terminal(key, tmp_path):
    with top(tmp_path) as terminal:
        terminal.expect("no server is running")
        if key:
            os.write(terminal.master, key)
        else:
            terminal.process.terminate()


def test_top_outlives_its_server_and_obeys_keys_while_one_is_frozen(tmp_path):
    repository, folder = Repository(tmp_path).add("first"), tmp_path / "run"
    with top(folder) as terminal:
        with Server(repository, folder=folder):
            terminal.expect("first/1")
            for _ in range(20):
                terminal.expect("first/1")
            assert psutil.Process(terminal.process.pid).num_fds() < 12
        terminal.expect("no server is running")
        with Server(repository.add("second"), folder=folder) as server:
            terminal.expect("second/1")
            server.process.send_signal(signal.SIGSTOP)
            try:
                wait_for(lambda: psutil.Process(terminal.process.pid).num_threads() > 1)
                os.write(terminal.master, b"q")
                wait_for(lambda: terminal.process.poll() is not None, "the end", limit_s=8)
            finally:
                server.process.send_signal(signal.SIGCONT)


def test_top_ends_quietly_when_its_reader_does(tmp_path):
    argv = [*SHOAL, "top", f"--runtime-dir={tmp_path}", "--interval-secs=0.1"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"shoal top")
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_a_lone_scheduler_is_not_ready_until_a_frontend_joins(tmp_path):
    (port,) = free_ports(1)
    repository = Repository(tmp_path).add("m")
    with Server(repository, f"--agent-port={port}", command="scheduler") as scheduler:
        scheduler.wait_for_log("loaded")
        assert agent_reply(port) == "up drain 100%\n"
        result = scheduler.command("status", "--interval-secs=0")
        assert (result.returncode, "no frontend is connected" in result.stdout) == (3, True)
        with Server(None, f"--agent-port={port}", command="frontend", folder=scheduler.runtime_dir):
            assert agent_reply(port) == "up ready 100%\n"
        wait_for(lambda: agent_reply(port) == "up drain 100%\n")

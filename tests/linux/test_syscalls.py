"""The system calls that conda's Python lacks, and the sweeper without them."""

import os
import secrets
import select
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from shoal.linux import syscalls
from shoal.scheduler.shell.processes.sweeper import sweep

LIMIT_S = 30


@pytest.fixture
def old_python(monkeypatch):
    for module, name in [(os, "pidfd_open"), (os, "memfd_create"), (signal, "pidfd_send_signal")]:
        monkeypatch.delattr(module, name, raising=False)


@contextmanager
def child(**variables):
    command = [sys.executable, "-I", "-S", "-c", "input('up')"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | variables, **pipes) as process:
        assert process.stdout.read(2) == b"up"
        yield process


def test_a_pidfd_signals_its_process_and_reports_its_end(old_python):
    with child() as process, os.fdopen(syscalls.pidfd_open(process.pid), "rb") as pidfd:
        assert not os.get_inheritable(pidfd.fileno())
        assert not select.select([pidfd], [], [], 0)[0]
        syscalls.pidfd_send_signal(pidfd.fileno(), signal.SIGKILL)
        assert select.select([pidfd], [], [], LIMIT_S)[0]
        assert process.wait() == -signal.SIGKILL
        with pytest.raises(ProcessLookupError):
            syscalls.pidfd_send_signal(pidfd.fileno(), signal.SIGKILL)


def test_a_file_in_memory_can_be_opened_again_and_is_not_inherited(old_python):
    with os.fdopen(syscalls.memfd_create("test"), "wb", buffering=0) as file:
        file.write(b"kept")
        assert Path(f"/proc/self/fd/{file.fileno()}").read_bytes() == b"kept"
        assert not os.get_inheritable(file.fileno())


def test_the_sweeper_kills_only_what_is_marked_even_without_pidfds(old_python):
    mark = secrets.token_hex(16)
    with child(MARK=mark) as marked, child() as other:
        sweep(f"MARK={mark}".encode())
        assert marked.wait(LIMIT_S) == -signal.SIGKILL
        assert other.poll() is None

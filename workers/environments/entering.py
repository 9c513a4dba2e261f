"""Replaces a new worker's process with the Python of its model's environment.

The process keeps its pid and its descriptors, so the scheduler sees only a slower load.
"""

import os
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import msgspec

from shoal.ipc.channel import ChannelClosedError
from shoal.ipc.environment_folder import environment_folder
from shoal.ipc.lifeline import INHERITANCE_VARIABLE, Inheritance
from shoal.ipc.memory_socket import accept_channel
from shoal.ipc.messages.frame import Frame
from shoal.ipc.messages.workers import LoadFailed
from shoal.workers.environments.interpreter import Interpreter
from shoal.workers.environments.store import is_unpacked, unpacked
from shoal.workers.process.failures import as_failure


def enter_environment(inheritance: Inheritance) -> NoReturn:
    """Restart this worker in `inheritance.environment`, or tell the scheduler why it cannot."""
    label, path = sys.argv[-1], Path(inheritance.environment)
    try:
        _restart(Interpreter(_root(path, inheritance)), inheritance, label)
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) else as_failure(error).message
        reason = f"cannot use the environment {path.name!r} (EXECUTION_ENV_PATH): {cause}"
        _refuse_load(reason, socket.socket(fileno=inheritance.sockets["scheduler"]))


def _root(path: Path, inheritance: Inheritance) -> Path:
    if is_unpacked(path):
        # Resolve links now, since one may be changed while this worker still imports through it.
        return path.resolve()
    return unpacked(path, environment_folder(inheritance.settings), inheritance.environment_digest)


def _restart(interpreter: Interpreter, inheritance: Inheritance, label: str) -> NoReturn:
    interpreter.try_importing("shoal.workers.loop")
    for descriptor in (inheritance.lifeline, *inheritance.sockets.values()):
        os.set_inheritable(descriptor, True)
    entered = msgspec.json.encode(msgspec.structs.replace(inheritance, environment="")).decode()
    argv = interpreter.command("shoal.workers", label)
    os.execve(argv[0], argv, interpreter.variables | {INHERITANCE_VARIABLE: entered})


def _refuse_load(reason: str, sock: socket.socket) -> NoReturn:
    with suppress(ChannelClosedError):
        channel = accept_channel(sock)
        channel.send(Frame([LoadFailed(reason)], []))
        while True:  # The scheduler ends this process when it reads that message.
            channel.receive()
    sys.exit(1)

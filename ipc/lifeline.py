"""How a child process starts: with the server's settings, and bound to the scheduler's life."""

import fcntl
import os
import select
import signal
import sys
from typing import Final

import msgspec

from shoal.config.server.settings import Settings

INHERITANCE_VARIABLE: Final = "_SHOAL_INHERITANCE"
# Among Gunicorn's descriptors: a pipe to which its arbiter writes while its loop turns.
HEARTBEAT_PIPE: Final = "heartbeat"
STACK_DUMP_SIGNAL: Final = signal.SIGRTMIN + 7  # One that no model is likely to use.


class Inheritance(msgspec.Struct, frozen=True):
    settings: Settings
    lifeline: int  # The reading end of a pipe that only the scheduler could write to.
    sockets: dict[str, int]
    environment: str = ""  # The Python environment that a worker has yet to move into.
    environment_digest: str = ""  # Of its archive, if the release store has that.


def inherit() -> Inheritance:
    """Call first in a child of the scheduler, which must lead its own process group."""
    inheritance = msgspec.json.decode(os.environ.pop(INHERITANCE_VARIABLE), type=Inheritance)
    for descriptor in (inheritance.lifeline, *inheritance.sockets.values()):
        os.set_inheritable(descriptor, False)
    _die_when_closed(inheritance.lifeline)
    return inheritance


def _die_when_closed(pipe: int) -> None:
    """Have the kernel kill this whole process group when the pipe's other end closes.

    That needs no thread, so it works on a model that is stuck in native code, and unlike
    PR_SET_PDEATHSIG it reaches the model's own children.
    """
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
    poll = select.poll()
    poll.register(pipe, select.POLLIN)
    if poll.poll(0):  # It closed before it was armed.
        sys.exit(1)

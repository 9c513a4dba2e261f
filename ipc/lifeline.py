"""How a child of the scheduler gets its settings, and is made to die when the scheduler does.

The *lifeline* is a pipe whose only writing end the scheduler holds, and never writes to. However
the scheduler exits, the kernel closes that end, which kills the child.
"""

import fcntl
import os
import select
import signal
import sys
from typing import Final

import msgspec

from shoal.config.server.settings import Settings

INHERITANCE_VARIABLE: Final = "_SHOAL_INHERITANCE"
# The key in `Inheritance.sockets` of the pipe on which Gunicorn's arbiter shows that it is alive.
HEARTBEAT_PIPE: Final = "heartbeat"
STACK_DUMP_SIGNAL: Final = signal.SIGRTMIN + 7  # A signal that no model is likely to use.


class Inheritance(msgspec.Struct, frozen=True):
    """What the scheduler passes to a child, as JSON in `INHERITANCE_VARIABLE`."""

    settings: Settings
    lifeline: int  # The descriptor of the lifeline's reading end.
    sockets: dict[str, int]  # The other descriptors that the child inherits, by name.
    environment: str = ""  # The model's own Python environment, if the worker has yet to enter it.
    environment_digest: str = ""  # The hash of that environment's archive, if the store has one.


def inherit() -> Inheritance:
    """Call this first in a child of the scheduler. The child must lead its own process group."""
    inheritance = msgspec.json.decode(os.environ.pop(INHERITANCE_VARIABLE), type=Inheritance)
    for descriptor in (inheritance.lifeline, *inheritance.sockets.values()):
        os.set_inheritable(descriptor, False)
    die_when_closed(inheritance.lifeline)
    return inheritance


def die_when_closed(pipe: int) -> None:
    """Have the kernel kill this whole process group when the pipe's other end closes.

    That needs no thread, so it works on a model that is stuck in native code, and unlike
    PR_SET_PDEATHSIG it reaches the model's own children.
    """
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
    poll = select.poll()
    poll.register(pipe, select.POLLIN)
    if poll.poll(0):  # The parent had exited already, so no signal will come.
        sys.exit(1)

"""The entry point of Gunicorn's arbiter, when the scheduler starts it under `shoal serve`."""

import logging
import os
import sys
from contextlib import suppress

from shoal.errors import ShoalError
from shoal.ipc.lifeline import HEARTBEAT_PIPE, inherit

if __name__ == "__main__":
    inheritance = inherit()
    pipe = inheritance.sockets.pop(HEARTBEAT_PIPE)

    def heartbeat() -> None:
        with suppress(OSError):  # The pipe is full if the scheduler has been stalled for long.
            os.write(pipe, b"\0")

    # This import is slow, so it waits until `inherit` has tied this process's life to its parent's.
    from shoal.frontend.process.server import run_frontends

    try:
        run_frontends(
            inheritance.settings, inheritance.sockets, heartbeat, scheduler_pid=os.getppid()
        )
    except ShoalError as error:  # A certificate or a secret has gone bad since the server started.
        logging.getLogger("shoal.frontend").error("%s", error.message)
        sys.exit(1)

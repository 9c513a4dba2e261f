"""Gunicorn, as `shoal serve` starts it."""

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
        with suppress(OSError):  # It is full if the scheduler has long stood still.
            os.write(pipe, b"\0")

    from shoal.frontend.process.server import (
        run_frontends,  # Slow, so only once the lifeline is armed.
    )

    try:
        run_frontends(inheritance.settings, inheritance.sockets, heartbeat, scheduler=os.getppid())
    except ShoalError as error:  # A certificate or a secret has gone bad since the server started.
        logging.getLogger("shoal.frontend").error("%s", error.message)
        sys.exit(1)

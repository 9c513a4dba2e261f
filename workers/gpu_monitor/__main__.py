"""The GPU monitor's process, as the scheduler starts it."""

import faulthandler
import socket
import sys
from contextlib import suppress

from shoal.ipc.channel import ChannelClosedError
from shoal.ipc.lifeline import STACK_DUMP_SIGNAL, inherit
from shoal.ipc.memory_socket import accept_channel
from shoal.log.logs import start_logging
from shoal.workers.gpu_monitor.loop import MonitorLoop


def main() -> None:
    inheritance = inherit()
    faulthandler.enable(inheritance.sockets["stacks"])
    faulthandler.register(STACK_DUMP_SIGNAL, inheritance.sockets["stacks"])
    start_logging(inheritance.settings, sys.argv[-1], inheritance.sockets["log"])
    with (
        socket.socket(fileno=inheritance.sockets["scheduler"]) as sock,
        suppress(ChannelClosedError),
    ):
        MonitorLoop(inheritance.settings, accept_channel(sock)).run()


if __name__ == "__main__":
    main()

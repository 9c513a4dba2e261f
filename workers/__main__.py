"""The entry point of a worker process. The scheduler runs it as `python -m shoal.workers`."""

import atexit
import faulthandler
import gc
import os
import socket
import sys
from contextlib import suppress

from shoal.ipc.lifeline import STACK_DUMP_SIGNAL, inherit
from shoal.log.logs import start_logging
from shoal.workers.process.prints import capture_prints
from shoal.workers.process.stacks import serve_stacks
from shoal.workers.startup import python_path, shoal_own_devices


def main() -> None:
    inheritance = inherit()
    faulthandler.enable(inheritance.sockets["stacks"])
    faulthandler.register(STACK_DUMP_SIGNAL, inheritance.sockets["stacks"])
    start_logging(inheritance.settings, sys.argv[-1], inheritance.sockets["log"])
    capture_prints()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # A Python model may import ONNX Runtime too.

    if inheritance.environment:
        from shoal.workers.environments.entering import enter_environment

        enter_environment(inheritance)
    if shoal_own_devices.install():
        os.environ["PYTHONPATH"] = python_path(os.environ)  # For the model's child processes.

    serve_stacks(inheritance.sockets["stacks"])

    # This import is slow, so it comes after `inherit`, which ties the life of this process to the
    # scheduler's.
    gc.disable()  # Imports make many objects and no garbage, so collecting only slows them.
    from shoal.workers.loop import run_worker

    gc.enable()
    status = run_worker(
        inheritance.settings, socket.socket(fileno=inheritance.sockets["scheduler"])
    )
    _exit_without_joining(status)


def _exit_without_joining(status: int) -> None:
    """Exit as Python would, but without waiting for threads that the model left running."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # The model may have closed or replaced the stream.
            stream.flush()
    os._exit(status)


if __name__ == "__main__":
    main()

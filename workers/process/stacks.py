"""Writes the worker's Python stacks whenever the scheduler asks, and lets it run on.

The signal that does so for a worker that is about to be killed interrupts system calls, and its
handler can crash on the frames of a thread that is running. This thread holds the GIL instead.
"""

import faulthandler
import os
import threading
from collections.abc import Callable
from contextlib import suppress

further_stacks: list[Callable[[], str]] = []  # Of what is not a thread, such as a waiting task.


def serve_stacks(descriptor: int) -> None:
    threading.Thread(target=_serve, args=(descriptor,), name="shoal stacks", daemon=True).start()


def _serve(descriptor: int) -> None:
    with suppress(OSError):
        while os.read(descriptor, 64):
            faulthandler.dump_traceback(descriptor)
            for describe in further_stacks:
                os.write(descriptor, describe().encode(errors="backslashreplace"))

"""Writes the worker's Python stacks whenever the scheduler asks, without disturbing the model.

A worker that is about to be killed gets `STACK_DUMP_SIGNAL` instead. That signal is not safe for a
worker that should live: it interrupts system calls, and its handler can crash on the frames of a
running thread. The thread in this module holds the GIL while it reads the frames.
"""

import faulthandler
import os
import threading
from collections.abc import Callable
from contextlib import suppress

# Each of these describes stacks that belong to no thread, such as those of waiting asyncio tasks.
extra_stack_sources: list[Callable[[], str]] = []


def serve_stacks(descriptor: int) -> None:
    threading.Thread(target=_serve, args=(descriptor,), name="shoal stacks", daemon=True).start()


def _serve(descriptor: int) -> None:
    with suppress(OSError):
        while os.read(descriptor, 64):
            faulthandler.dump_traceback(descriptor)
            for describe in extra_stack_sources:
                os.write(descriptor, describe().encode(errors="backslashreplace"))

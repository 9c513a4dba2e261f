"""Keeps a child that a model forks from acting as the worker.

Such a child has a copy of the worker's stack and objects. It has none of the worker's shared memory
(see `shoal.ipc.shm.segments`), and must send nothing to the scheduler.
"""

import ctypes
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Final

_Handler: Final = ctypes.CFUNCTYPE(None)
# Keeps the callbacks alive, since the C library has only their addresses.
_handlers: Final[list[object]] = []


def before_every_fork(action: Callable[[], None]) -> None:
    """Call `action` on the thread that is about to fork, whether Python or a C library forks.

    `action` may be called twice for one fork. It is not called when `subprocess` runs a program.
    """
    os.register_at_fork(before=action)
    libc, handler = ctypes.CDLL(None), _Handler(action)
    _handlers.append(handler)
    if hasattr(libc, "__register_atfork"):  # glibc's pthread_atfork is not in its shared library.
        libc["__register_atfork"](handler, None, None, None)
    else:
        libc.pthread_atfork(handler, None, None)


def exit_if_forked(pid: int) -> None:
    """End this process if it is a forked child that has returned from the model's code.

    Call this in a `finally` around that code, with the pid from before it. The child exits with the
    status that a script would have had.
    """
    if os.getpid() == pid:
        return
    status = 1
    try:
        error = sys.exception()
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            status = error.code or 0
        elif error is None:
            status = 0
        else:
            traceback.print_exception(error)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):  # The model may have closed or replaced the stream.
                stream.flush()
    finally:
        os._exit(status)

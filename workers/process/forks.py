"""Keeps a child that a model forks from acting as the worker.

Such a child has a copy of the worker's stack and objects. It has none of its shared memory (see
`shoal.ipc.shm.segments`), and must say nothing to the scheduler.
"""

import ctypes
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Final

_Handler: Final = ctypes.CFUNCTYPE(None)
_handlers: Final[list[object]] = []  # The C library keeps only their addresses.


def before_every_fork(action: Callable[[], None]) -> None:
    """Call `action` on the thread that is about to fork, whether Python or a C library does it.

    It may be called twice for one fork. Running a program, as `subprocess` does, is no fork.
    """
    os.register_at_fork(before=action)
    libc, handler = ctypes.CDLL(None), _Handler(action)
    _handlers.append(handler)
    if hasattr(libc, "__register_atfork"):  # glibc's pthread_atfork is not in its shared library.
        libc["__register_atfork"](handler, None, None, None)
    else:
        libc.pthread_atfork(handler, None, None)


def exit_if_forked(pid: int) -> None:
    """Call it in a `finally` around the model's code, with the pid that went into that code.

    A child that comes out of it ends here, with the status that a script would have had.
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
            with suppress(Exception):  # The model may have closed or replaced it.
                stream.flush()
    finally:
        os._exit(status)

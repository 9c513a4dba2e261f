"""What the API knows of the process that it runs in. A worker holds one model, so it is global."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Final

from shoal.errors import ShoalError
from shoal.workers.backends.interface import Host
from shoal.workers.backends.python.pb_utils.errors import TritonModelException

if TYPE_CHECKING:
    from shoal.workers.backends.python.pb_utils.lending import Lender


@dataclass
class _Runtime:
    host: Host | None = None
    model_dir: Path | None = None
    lender: "Lender | None" = None
    decoupled: bool = False
    loop_thread: threading.Thread | None = None  # Where `async def execute` runs.
    overlapping: bool = False  # Whether a batch ends before its `async def execute` does.


runtime: Final = _Runtime()


@contextmanager
def asking_host() -> Iterator[Host]:
    """Yield the host, and raise its errors as models expect them."""
    if runtime.host is None:
        raise TritonModelException("this needs a server; in a test, use shoal.testing")
    try:
        yield runtime.host
    except ShoalError as error:
        raise TritonModelException(error.message) from None


def on_shared_loop() -> bool:
    return runtime.overlapping and threading.current_thread() is runtime.loop_thread


def batch_waits_for_this_thread() -> bool:
    thread = threading.current_thread()
    on_awaited_loop = thread is runtime.loop_thread and not runtime.overlapping
    return on_awaited_loop or thread is threading.main_thread()

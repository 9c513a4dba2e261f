"""The limits on a request's size, and the memory that its body arrives in.

An *upload* is a body that takes more than one read to arrive. If it has binary tensors, it is
received into this frontend's *arena* of shared memory, so that they never have to be copied. So is
a large JSON body, which a codec helper then reads there.
"""

import copy
import mmap
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Final, final

import numpy as np

from shoal.config.server.settings import Settings
from shoal.errors import Code, ShoalError
from shoal.frontend.buffers import SMALL_BYTES, BufferBudget
from shoal.frontend.offload.blocks import BlockRange
from shoal.frontend.scheduler_client.session import SchedulerSession
from shoal.frontend.statuses import HttpError
from shoal.ipc.reports.models import Refusal
from shoal.ipc.shm.arena import Block, MemoryFullError
from shoal.ipc.shm.blocks import ALIGNMENT_BYTES

MAX_HEAD_BYTES: Final = 32 << 10  # The request line and the headers together.
MAX_HEADERS: Final = 128
SPILL_AFTER_S: Final = 1.0  # An upload that takes longer is moved out of shared memory.
# Unfinished bodies may take this much shared memory in all. Further ones go to private memory.
MAX_ARENA_BYTES: Final = 16 << 20

# From this size NumPy asks for huge pages, so a client could pin megabytes by sending a few bytes.
# Larger bodies are mapped directly instead.
_MALLOC_BYTES: Final = 4 << 20
_NOTHING: Final = memoryview(b"")


class Uploads:
    """Accounts for all the unfinished request bodies in one frontend."""

    def __init__(
        self, settings: Settings, on_refusal: Callable[[Refusal], None] = lambda refusal: None
    ) -> None:
        self.arena_bytes = 0  # How much of this frontend's shared memory they take.
        self.budget = BufferBudget(settings, on_refusal)
        # Only bytes that have arrived are charged, so declaring a large body reserves nothing.
        self.charge = self.budget.charge_upload
        self.refund = self.budget.refund_upload
        self._max_body_bytes = settings.http_max_input_size
        self._timeout_s = settings.http_read_timeout_secs

    def check_size(self, size_bytes: int) -> None:
        if size_bytes > self._max_body_bytes:
            limit = f"{self._max_body_bytes} bytes (--http-max-input-size)"
            raise HttpError(413, f"the request's body is larger than {limit}")

    def keep(self, body: "bytes | memoryview | Upload") -> "Upload":
        """Take over a whole body that must wait, and keep it charged until the result is closed.

        Raises if it was not yet charged, and does not fit the budget. A small one always fits.
        """
        if isinstance(body, Upload):
            return body.take()
        if len(body) <= SMALL_BYTES:
            self.budget.used_bytes += len(body)
        else:
            self.charge(len(body))
        upload = Upload(self, 0, None, 0)
        upload.view, upload.filled_bytes = memoryview(body), len(body)
        return upload

    def timeout_error(self) -> HttpError:
        limit = f"{self._timeout_s:g} s (--http-read-timeout-secs)"
        return HttpError(408, f"the request took longer to arrive than {limit}")


def head_too_large() -> HttpError:
    limit = f"{MAX_HEAD_BYTES} bytes or {MAX_HEADERS} fields"
    return HttpError(431, f"the request's line and headers exceed {limit}")


def check_head(target: bytes, headers: Iterable[tuple[bytes, bytes]]) -> None:
    sizes = [len(name) + len(value) for name, value in headers]
    if len(sizes) > MAX_HEADERS or len(target) + sum(sizes) > MAX_HEAD_BYTES:
        raise head_too_large()


def check_codings(headers: Iterable[tuple[bytes, bytes]]) -> None:
    """For a request that has a Transfer-Encoding: raise unless that is just `chunked`."""
    codings = [value for name, value in headers if name.lower() == b"transfer-encoding"]
    if b",".join(codings).strip().lower() != b"chunked":
        raise ShoalError("the only Transfer-Encoding is chunked", Code.UNSUPPORTED)


@final
class Upload:
    """A body of known length, received straight into the memory where it will be used."""

    def __init__(
        self, uploads: Uploads, size_bytes: int, session: SchedulerSession | None, tail_offset: int
    ) -> None:
        """Allocate room for the body: in the session's arena if possible, or else privately.

        In the arena, the body is placed so that its binary tail, at `tail_offset`, is aligned.
        """
        self.filled_bytes = 0
        self._uploads = uploads
        self._session = session
        self._block: Block | None = None
        self._start = -tail_offset % ALIGNMENT_BYTES
        if session is not None and uploads.arena_bytes + size_bytes <= MAX_ARENA_BYTES:
            try:
                self._block = session.allocate(self._start + size_bytes)
                uploads.arena_bytes += size_bytes
            except MemoryFullError:
                pass  # Use private memory. The arena may have room once the body has arrived.
        self.view = self._block.view[self._start :] if self._block else _private(size_bytes)

    def fill(self, size_bytes: int) -> bool:
        """Record that more of `view` has been written, and return whether it is now full."""
        self._uploads.charge(size_bytes)
        self.filled_bytes += size_bytes
        if self.filled_bytes - size_bytes < _MALLOC_BYTES <= self.filled_bytes and not self._block:
            _use_huge_pages(self.view)
        return self.filled_bytes == len(self.view)

    @property
    def is_in_arena(self) -> bool:
        return self._block is not None

    def lies_in(self, session: SchedulerSession) -> bool:
        """Return whether the body is in this session's arena, and not in an earlier session's."""
        return self._block is not None and self._session is session

    def publish(self) -> tuple[int, int]:
        """Pass ownership of the block to a request. Return its id, and the body's offset in it."""
        block, self._block = self._block, None
        assert block is not None
        self._uploads.arena_bytes -= len(self.view)
        return block.id, self._start

    def take(self) -> "Upload":
        """Move the body to a new `Upload`, so that closing or spilling this one does nothing."""
        taken = copy.copy(self)
        self._block, self.filled_bytes, self.view = None, 0, _NOTHING
        return taken

    def lend(self) -> BlockRange | memoryview:
        """Return the body as a job's input. Do not spill or close it until that job has ended."""
        if self._block is None:
            return self.view
        return BlockRange(self._block, self._start, len(self.view))

    def spill(self) -> None:
        """Move the body to private memory, so that a slow client does not pin the arena."""
        if self._block is not None:
            private = _private(len(self.view))
            private[: self.filled_bytes] = self.view[: self.filled_bytes]
            self._free_block()
            self.view = private

    def close(self) -> None:
        self._free_block()
        self._uploads.refund(self.filled_bytes)
        self.filled_bytes = 0

    def _free_block(self) -> None:
        block, self._block = self._block, None
        if block is not None and self._session is not None:
            self._uploads.arena_bytes -= len(self.view)
            self._session.free(block)


def _private(size_bytes: int) -> memoryview:
    """Allocate private memory that costs nothing until it is written."""
    if not size_bytes:
        return _NOTHING
    if size_bytes < _MALLOC_BYTES:
        return np.empty(size_bytes, np.uint8).data
    return memoryview(mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE))


def _use_huge_pages(view: memoryview) -> None:
    """Switch to huge pages, once the client has shown that it really is sending a large body.

    Faulting in small pages would take longer than receiving the bytes.
    """
    assert isinstance(view.obj, mmap.mmap)
    with suppress(OSError):  # The kernel may not support them.
        view.obj.madvise(mmap.MADV_HUGEPAGE)

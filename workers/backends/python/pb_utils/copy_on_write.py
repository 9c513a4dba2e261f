"""Private, writable arrays of large inputs, which the kernel copies only if it has to.

Most models only read their inputs. So a segment is mapped a second time, privately: its pages are
the segment's own until they are written. That is sound while the batch holds the block, and
`settle` sees that nothing depends on it afterwards:

- An array that is still alive would show the block's next use, so its pages are copied.
- A page that was written would hide the block's next use, so the mappings are dropped.

Either costs several times a plain copy. A model that does one of them once, or that forks, gets
plain copies from then on. The rest of a mapping that such an array keeps alive becomes zeros.
"""

import ctypes
import mmap
import os
import resource
import weakref
from bisect import bisect
from contextlib import suppress
from typing import Final

import numpy as np
from msgspec import Struct

from shoal.errors import ShoalError
from shoal.ipc.channel import ChannelClosedError
from shoal.ipc.shm.blocks import ALIGNMENT_BYTES, aligned
from shoal.ipc.shm.segments import SegmentMapping
from shoal.ipc.shm.tensors import Array

MIN_BYTES: Final = 256 << 10  # Below this, copying is as quick as keeping track.

_MADV_POPULATE_WRITE: Final = 23  # Since Linux 5.14.
_MAP_FIXED: Final = 0x10  # The same on x86 and Arm.
_PAGEMAP: Final = "/proc/self/pagemap"
_ENTRY_BYTES: Final = 8
# The top byte of a page's entry says: present (0x80), swapped (0x40), and a file's (0x20).
_NOT_COPIED: Final = bytes(top for top in range(256) if top & 0x20 or not top & 0xC0)

# Python's own `mmap` cannot map over an existing range.
_mmap: Final = ctypes.CFUNCTYPE(
    ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
)(("mmap", ctypes.CDLL(None)))


class _Twin(Struct):
    """The private mapping of a segment."""

    mapping: mmap.mmap
    address: int
    shared_address: int


class _Loan(Struct):
    twin: _Twin
    offset: int
    size_bytes: int
    array: "weakref.ref[Array]"  # Every view of it refers to it.

    def pages(self) -> range:
        """Counted from the start of the mapping."""
        last = (self.offset + self.size_bytes - 1) // mmap.PAGESIZE
        return range(self.offset // mmap.PAGESIZE, last + 1)


class CopyOnWrite:
    """For one thread at a time."""

    def __init__(self) -> None:
        self.loans: list[_Loan] = []  # Since the last `settle`.
        self._edges: list[int] = []  # The addresses at which those begin and end, in order.
        self._twins: weakref.WeakKeyDictionary[SegmentMapping, _Twin] = weakref.WeakKeyDictionary()
        self._pagemap: int | None = None
        self._faults = -1  # Of the whole process, when the pages were last known to be clean.
        self._given_up = False

    def private(self, view: Array) -> Array:
        """An array that behaves as `view.copy()` does, provided that `settle` is called in time."""
        segment = view.base
        if self._given_up or not isinstance(segment, SegmentMapping) or segment.is_released:
            return view.copy()
        if view.flags.writeable:  # An output, in this process's own arena.
            return view.copy()
        twin = self._twins.get(segment) or self._map(segment)
        start = _address(view)
        if twin is None or start % ALIGNMENT_BYTES or not self._claim(start, view.nbytes):
            return view.copy()
        offset = start - twin.shared_address
        array: Array = np.ndarray(view.shape, view.dtype, twin.mapping, offset)
        self.loans.append(_Loan(twin, offset, view.nbytes, weakref.ref(array)))
        return array.view()  # Or its `base` would be the whole segment, and not be tracked.

    def settle(self) -> None:
        """Call it before the blocks are released."""
        if self._any_kept() or self._any_written():  # In this order: a thread may be writing.
            self.give_up()
        self.loans.clear()
        self._edges.clear()

    def give_up(self) -> None:
        """Make every living array independent of its segment, and only plain copies from now on."""
        self._given_up = True
        self._twins.clear()
        kept: dict[int, list[_Loan]] = {}
        while self.loans:
            if (loan := self.loans.pop()).array() is not None:
                kept.setdefault(loan.twin.address, []).append(loan)
        for loans in kept.values():
            _keep_only(loans[0].twin, loans)

    def _claim(self, start: int, size_bytes: int) -> bool:
        """Two inputs can be the same bytes, and neither may see what is written to the other."""
        edges = self._edges
        index = bisect(edges, start)
        if index % 2 or (index < len(edges) and edges[index] < start + size_bytes):
            return False
        edges[index:index] = start, start + size_bytes
        return True

    def _any_kept(self) -> bool:
        for loan in self.loans:  # noqa: SIM110 (a generator takes twice as long)
            if loan.array() is not None:
                return True
        return False

    def _any_written(self) -> bool:
        """No page is copied without a fault, and counting those is far quicker than looking."""
        usage = resource.getrusage(resource.RUSAGE_SELF)
        before, self._faults = self._faults, usage.ru_minflt + usage.ru_majflt
        if self._faults == before or (pagemap := self._pagemap) is None:
            return False
        return any(_has_copies(pagemap, loan.twin.address, loan.pages()) for loan in self.loans)

    def _map(self, segment: SegmentMapping) -> _Twin | None:
        if self._pagemap is None:
            self._pagemap = _open_pagemap()
        if self._pagemap is not None and not self._given_up:
            with suppress(ShoalError, ChannelClosedError):
                mapping = segment.map_privately()
                twin = self._twins[segment] = _Twin(mapping, _start(mapping), _start(segment))
                return twin
        self.give_up()
        return None


def _open_pagemap() -> int | None:
    """None unless this kernel can both copy pages on request, and say that it has."""
    try:
        pagemap = os.open(_PAGEMAP, os.O_RDONLY)
    except OSError:
        return None
    with suppress(OSError), mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) as trial:
        _copy_pages(trial, range(1))
        if _has_copies(pagemap, _start(trial), range(1)):
            return pagemap
    os.close(pagemap)
    return None


def _copy_pages(mapping: mmap.mmap, pages: range) -> None:
    """As a write to each would, but safely while another thread is writing."""
    mapping.madvise(_MADV_POPULATE_WRITE, pages.start * mmap.PAGESIZE, len(pages) * mmap.PAGESIZE)


def _keep_only(twin: _Twin, loans: list[_Loan]) -> None:
    """Copy the pages of these loans, and put zeros in place of all else that `twin` shows."""
    end = 0
    for loan in sorted(loans, key=lambda loan: loan.offset):
        _copy_pages(twin.mapping, loan.pages())
        _blank(twin, end, loan.offset)
        end = loan.offset + loan.size_bytes
    _blank(twin, end, len(twin.mapping))
    twin.mapping.madvise(mmap.MADV_DOFORK)  # It no longer shows the segment.


def _blank(twin: _Twin, start: int, end: int) -> None:
    first = min(aligned(start, mmap.PAGESIZE), end)
    last = max(end - end % mmap.PAGESIZE, first)
    twin.mapping[start:first] = bytes(first - start)
    twin.mapping[last:end] = bytes(end - last)
    if first < last:
        address, protection = twin.address + first, mmap.PROT_READ | mmap.PROT_WRITE
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        if _mmap(address, last - first, protection, flags, -1, 0) != address:
            raise MemoryError("an input that the model keeps cannot be unmapped from its segment")


def _has_copies(pagemap: int, address: int, pages: range) -> bool:
    first = address // mmap.PAGESIZE + pages.start
    entries = os.pread(pagemap, len(pages) * _ENTRY_BYTES, first * _ENTRY_BYTES)
    return bool(entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES].translate(None, _NOT_COPIED))


def _start(mapping: mmap.mmap) -> int:
    return _address(np.frombuffer(mapping, np.uint8))


def _address(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address

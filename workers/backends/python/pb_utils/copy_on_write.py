"""Gives a model private, writable arrays of its large inputs, usually without copying them.

Most models only read their inputs. So the segment that holds an input is mapped a second time, with
MAP_PRIVATE. That mapping shares the segment's pages until one is written, and the kernel then
copies that page. This is safe while the batch holds the input's block. Afterwards the block is
reused, so `end_batch` deals with two cases:

- The model has kept an array, which would show the block's next contents. The array's pages are
  copied, and the rest of its mapping is replaced with zeros.
- The model has written to a page, whose copy would hide the block's next contents. The mappings are
  dropped.

Either case costs several times as much as a plain copy. So a model that does one of them once, or
that forks, gets plain copies from then on.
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

MIN_BYTES: Final = 256 << 10  # Below this size, copying an array is as quick as tracking it.

_MADV_POPULATE_WRITE: Final = 23  # Since Linux 5.14.
_MAP_FIXED: Final = 0x10  # The same on x86 and Arm.
_PAGEMAP: Final = "/proc/self/pagemap"
_ENTRY_BYTES: Final = 8
# The top byte of a page's entry in the pagemap has the flags present (0x80), swapped (0x40) and
# file-backed (0x20). These are the values that it has for a page that has not been copied.
_NOT_COPIED: Final = bytes(top for top in range(256) if top & 0x20 or not top & 0xC0)

# Python's own `mmap` cannot map over an existing range.
_mmap: Final = ctypes.CFUNCTYPE(
    ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
)(("mmap", ctypes.CDLL(None)))


class _PrivateMapping(Struct):
    """The second, private mapping of a segment."""

    mapping: mmap.mmap
    address: int
    shared_address: int  # Where the segment's ordinary, shared mapping starts.


class _Loan(Struct):
    """An array that a model was given in a private mapping."""

    private: _PrivateMapping
    offset: int
    size_bytes: int
    array: "weakref.ref[Array]"  # Every view refers to this array, so it lives as long as any does.

    def pages(self) -> range:
        """The numbers of the array's pages, counted from the start of the mapping."""
        last = (self.offset + self.size_bytes - 1) // mmap.PAGESIZE
        return range(self.offset // mmap.PAGESIZE, last + 1)


class CopyOnWriteInputs:
    """Makes the private arrays, and tracks them until their batch ends. It is not thread-safe."""

    def __init__(self) -> None:
        self.loans: list[_Loan] = []  # The arrays made since the last `end_batch`.
        self._edges: list[int] = []  # The sorted start and end addresses of their inputs.
        self._private_mappings: weakref.WeakKeyDictionary[SegmentMapping, _PrivateMapping] = (
            weakref.WeakKeyDictionary()
        )
        self._pagemap: int | None = None
        # The process's count of page faults when the pages were last known to be unwritten.
        self._faults = -1
        self._copies_only = False

    def private_array(self, view: Array) -> Array:
        """Return an array that acts as `view.copy()`, if `end_batch` is called in time."""
        segment = view.base
        if self._copies_only or not isinstance(segment, SegmentMapping) or segment.is_released:
            return view.copy()
        # This is a staged output in the worker's own arena, and not an input.
        if view.flags.writeable:
            return view.copy()
        private = self._private_mappings.get(segment) or self._map(segment)
        start = _address(view)
        if private is None or start % ALIGNMENT_BYTES or not self._claim(start, view.nbytes):
            return view.copy()
        offset = start - private.shared_address
        array: Array = np.ndarray(view.shape, view.dtype, private.mapping, offset)
        self.loans.append(_Loan(private, offset, view.nbytes, weakref.ref(array)))
        # Return a view, whose `base` is the tracked array. The `base` of `array` itself would let
        # the model keep the whole mapping unnoticed.
        return array.view()

    def end_batch(self) -> None:
        """Call before the batch's blocks are released."""
        # Check for kept arrays first: a thread that still has one may yet write to it.
        if self._any_kept() or self._any_written():
            self.switch_to_copies()
        self.loans.clear()
        self._edges.clear()

    def switch_to_copies(self) -> None:
        """Detach every live array from its segment, and make only plain copies from now on."""
        self._copies_only = True
        self._private_mappings.clear()
        kept: dict[int, list[_Loan]] = {}
        while self.loans:
            if (loan := self.loans.pop()).array() is not None:
                kept.setdefault(loan.private.address, []).append(loan)
        for loans in kept.values():
            _keep_only(loans[0].private, loans)

    def _claim(self, start: int, size_bytes: int) -> bool:
        """Reserve these bytes for one array, or return False if another array overlaps them.

        Two inputs can be the same bytes, and neither may see what is written to the other.
        """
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
        """Whether a page was copied. A copy needs a fault, and counting those is quick."""
        usage = resource.getrusage(resource.RUSAGE_SELF)
        before, self._faults = self._faults, usage.ru_minflt + usage.ru_majflt
        if self._faults == before or (pagemap := self._pagemap) is None:
            return False
        return any(_has_copies(pagemap, loan.private.address, loan.pages()) for loan in self.loans)

    def _map(self, segment: SegmentMapping) -> _PrivateMapping | None:
        if self._pagemap is None:
            self._pagemap = _open_pagemap()
        if self._pagemap is not None and not self._copies_only:
            with suppress(ShoalError, ChannelClosedError):
                mapping = segment.map_privately()
                private = self._private_mappings[segment] = _PrivateMapping(
                    mapping, _start(mapping), _start(segment)
                )
                return private
        self.switch_to_copies()
        return None


def _open_pagemap() -> int | None:
    """Open the pagemap, or return None unless the kernel can copy pages and report it there."""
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
    """Have the kernel copy the pages as a write would, but safely while other threads write."""
    mapping.madvise(_MADV_POPULATE_WRITE, pages.start * mmap.PAGESIZE, len(pages) * mmap.PAGESIZE)


def _keep_only(private: _PrivateMapping, loans: list[_Loan]) -> None:
    """Copy the pages of these loans, and replace the rest of the mapping with zeros."""
    end = 0
    for loan in sorted(loans, key=lambda loan: loan.offset):
        _copy_pages(private.mapping, loan.pages())
        _blank(private, end, loan.offset)
        end = loan.offset + loan.size_bytes
    _blank(private, end, len(private.mapping))
    # The mapping no longer shows the segment, so a forked child may have it.
    private.mapping.madvise(mmap.MADV_DOFORK)


def _blank(private: _PrivateMapping, start: int, end: int) -> None:
    first = min(aligned(start, mmap.PAGESIZE), end)
    last = max(end - end % mmap.PAGESIZE, first)
    private.mapping[start:first] = bytes(first - start)
    private.mapping[last:end] = bytes(end - last)
    if first < last:
        address, protection = private.address + first, mmap.PROT_READ | mmap.PROT_WRITE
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

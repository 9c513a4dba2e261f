"""Tensors in a client's own shared memory, whatever protocol brought the request.

A codec that finds `REGION` among a tensor's parameters asks `Regions` for a window:

- An input's window goes in `DecodedRequest.windows`, under the input's index, and its content is
  left empty. Submitting the request copies the bytes into the arena.
- An output's window goes in its `OutputForm`. The encoder calls `write`, and sends no data for it.

The client can truncate its file at any moment, so the file is copied and never mapped.
"""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Final

from msgspec import Struct

from shoal.config.datatypes import BYTES, DATATYPES
from shoal.config.model import Shape
from shoal.errors import Code, ShoalError, quote
from shoal.frontend.client_shm.region_files import open_key
from shoal.frontend.parameters import read_count, read_flag
from shoal.ipc.reports.regions import Region

REGION: Final = "shared_memory_region"
_SIZE: Final = "shared_memory_byte_size"
_OFFSET: Final = "shared_memory_offset"


class OpenRegion:
    """A registered region. Its descriptor keeps the file alive, even if the client unlinks it."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self.subject = f"shared memory region {quote(region.name)}"
        self._descriptor: int | None = None
        self._registered = True
        with suppress(ShoalError):  # A request that uses the region retries, and gets the error.
            self._descriptor = self._open()

    def descriptor(self) -> int:
        """Return the file's descriptor, or raise if the region was unregistered or truncated."""
        if not self._registered:
            raise ShoalError(f"{self.subject} was unregistered during the request", Code.NOT_FOUND)
        if self._descriptor is None:
            self._descriptor = self._open()
        if os.fstat(self._descriptor).st_size < self.region.offset + self.region.size_bytes:
            raise self.truncated()
        return self._descriptor

    def truncated(self) -> ShoalError:
        return ShoalError(f"{self.subject} has been truncated since it was registered")

    def close(self) -> None:
        self._registered = False
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _open(self) -> int:
        region = self.region
        descriptor, found = open_key(region.key, self.subject)
        if (found.st_dev, found.st_ino) != (region.device, region.inode):
            os.close(descriptor)
            raise ShoalError(
                f"{self.subject}: the file of key {quote(region.key)} has been replaced; "
                "unregister the region, and register it again"
            )
        return descriptor


class RegionWindow(Struct, frozen=True):
    """The part of a region that a request gives to one tensor."""

    source: OpenRegion
    position: int  # From the start of the file.
    size_bytes: int
    subject: str  # Names the tensor in error messages.

    def read_into(self, view: memoryview) -> None:
        """Fills all of `view`, which has the window's size, or raises `ShoalError`."""
        descriptor, done = self.source.descriptor(), 0
        while done < len(view):
            count = os.preadv(descriptor, [view[done:]], self.position + done)
            if not count:
                raise self.source.truncated()
            done += count

    def write(self, data: bytes | memoryview) -> None:
        """Writes at the start of the window, or raises `ShoalError`."""
        source, view, done = self.source, memoryview(data), 0
        if len(view) > self.size_bytes:
            raise ShoalError(
                f"{self.subject} has {len(view)} bytes, "
                f"but its {_SIZE!r} in {source.subject} is {self.size_bytes}"
            )
        try:
            while done < len(view):
                done += os.pwrite(source.descriptor(), view[done:], self.position + done)
        except OSError as error:  # Pages are allocated on first write, so /dev/shm may be full.
            message = f"cannot write {self.subject} to {source.subject}: {error.strerror}"
            raise ShoalError(message, Code.UNAVAILABLE) from None
        source.descriptor()  # The client may have truncated it between the check and the write.


class Regions:
    """This frontend's copy of the scheduler's list of registered regions."""

    def __init__(self, allowed: bool = False) -> None:
        self.allowed = allowed
        self._open: dict[str, OpenRegion] = {}

    def update(self, changes: Mapping[str, Region | None]) -> None:
        """Apply the changes in a catalog update. None means that a region was unregistered."""
        for name, region in changes.items():
            if (old := self._open.get(name)) is not None:
                if old.region == region:
                    continue
                self._open.pop(name).close()
            if region is not None and self.allowed:
                self._open[name] = OpenRegion(region)

    def close(self) -> None:
        self.update(dict.fromkeys(self._open))

    def require_allowed(self) -> None:
        if not self.allowed:
            raise ShoalError(
                "client shared memory is disabled; start the server with --allow-client-shm=true",
                Code.UNSUPPORTED,
            )

    def status(self, name: str) -> list[Region]:
        """Return the region with this name, or every region if the name is empty."""
        return [self._find(one).region for one in ([name] if name else sorted(self._open))]

    def input_window(
        self, name: str, datatype: str, shape: Shape, parameters: Mapping[str, object]
    ) -> RegionWindow:
        """Return where an input lies. Its datatype and shape must have been checked already."""
        window = self._window(f"input {name!r}", parameters)
        needed_bytes = math.prod(shape) * DATATYPES[datatype].size_bytes
        if datatype != BYTES and window.size_bytes != needed_bytes:
            raise ShoalError(
                f"{window.subject} has {window.size_bytes} bytes in {window.source.subject}, "
                f"but {datatype} {list(shape)} needs {needed_bytes}"
            )
        return window

    def output_window(self, name: str, parameters: Mapping[str, object]) -> RegionWindow:
        subject = f"output {name!r}"
        if read_count(parameters, "classification", f" of {subject}"):
            raise ShoalError(f"{subject} cannot have both {REGION!r} and 'classification'")
        if read_flag(parameters, "binary_data", False, f" of {subject}"):
            raise ShoalError(f"{subject} cannot have both {REGION!r} and 'binary_data'")
        return self._window(subject, parameters)

    def _window(self, subject: str, parameters: Mapping[str, object]) -> RegionWindow:
        self.require_allowed()
        name, of = parameters[REGION], f" of {subject}"
        if not isinstance(name, str):
            raise ShoalError(f"parameter {REGION!r}{of} must be a string, not {quote(name)}")
        if _SIZE not in parameters:
            raise ShoalError(f"{subject} has {REGION!r}, so it needs {_SIZE!r} too")
        offset, size_bytes = read_count(parameters, _OFFSET, of), read_count(parameters, _SIZE, of)
        source = self._find(name)
        if offset + size_bytes > source.region.size_bytes:
            raise ShoalError(
                f"{subject} takes {size_bytes} bytes at offset {offset}, "
                f"but {source.subject} has only {source.region.size_bytes}"
            )
        source.descriptor()  # Fail now if the file is unusable, before the request costs anything.
        return RegionWindow(source, source.region.offset + offset, size_bytes, subject)

    def _find(self, name: str) -> OpenRegion:
        if (found := self._open.get(name)) is None:
            message = f"unknown shared memory region {quote(name)}: it is not registered"
            raise ShoalError(message, Code.NOT_FOUND)
        return found

"""Reads an archive's members in bounded memory.

Left to itself, `tarfile` keeps every member that it has seen, and reads a header of any size whole:
a megabyte of gzip can hold a name of a gigabyte.
"""

import tarfile
from collections.abc import Iterator
from typing import Any, Final, Self

from shoal.errors import ShoalError

MAX_HEADER_BYTES: Final = 2**20  # For one member's names, attributes and sparse-file map.

_TOO_LARGE: Final = (
    f"one of its members has over {MAX_HEADER_BYTES >> 20} MiB of names and attributes; "
    "unpack it, and name the folder"
)


class _LimitedReader:
    """Wraps the archive's stream while one member's headers are read, and limits their size."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._left_bytes = MAX_HEADER_BYTES

    def read(self, size_bytes: int) -> bytes:
        if not 0 <= size_bytes <= self._left_bytes:
            raise ShoalError(_TOO_LARGE)
        self._left_bytes -= size_bytes
        data: bytes = self._stream.read(size_bytes)
        if len(data) < size_bytes and self._left_bytes + size_bytes < MAX_HEADER_BYTES:
            raise tarfile.ReadError("the archive ends inside a member's headers")
        return data

    def tell(self) -> int:
        position: int = self._stream.tell()
        return position


class BoundedMember(tarfile.TarInfo):
    """A `TarInfo` whose headers have a limited size, for `tarfile.open(tarinfo=...)`."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
        stream = archive.fileobj
        # `tarfile` calls this again for the header after an extended one. Both share one limit.
        if not isinstance(stream, _LimitedReader):
            archive.fileobj = _LimitedReader(stream)
        try:
            return super().fromtarfile(archive)
        # An endless chain of extended headers, or a bad number in one.
        except (RecursionError, ValueError):
            raise tarfile.ReadError("a member's headers are malformed") from None
        finally:
            archive.fileobj = stream


def members(archive: Any) -> Iterator[tarfile.TarInfo]:
    """Yield the archive's members, without letting `tarfile` accumulate them."""
    while (member := archive.next()) is not None:
        archive.members.clear()
        # Global attributes pile up from one member to the next.
        if (
            sum(len(key) + len(text) for key, text in archive.pax_headers.items())
            > MAX_HEADER_BYTES
        ):
            raise ShoalError(_TOO_LARGE)
        yield member

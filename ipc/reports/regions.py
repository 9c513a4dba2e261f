"""A region of a client's own shared memory, as the scheduler lists it."""

from typing import Final

from msgspec import Struct

MAX_REGIONS: Final = 4096  # Each takes a descriptor in every frontend.


class Region(Struct, frozen=True):
    name: str
    key: str  # As the client spelt it.
    offset: int  # From the start of the file.
    size_bytes: int
    device: int  # With the inode, it tells the file from a later one that has the same key.
    inode: int
    serial: int = 0  # The scheduler's. It tells the region from a later one of the same name.

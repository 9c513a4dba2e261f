"""The shared memory that clients have registered, through Triton's system shared memory API."""

from typing import Final

from msgspec import Struct

MAX_REGIONS: Final = 4096  # Each takes a descriptor in every frontend.


class Region(Struct, frozen=True):
    """A named part of a client's file in /dev/shm. Each frontend opens the file for itself."""

    name: str
    key: str  # The file's name, as the client spelt it.
    offset: int  # From the start of the file.
    size_bytes: int
    # These two tell the registered file from one that is later created under the same key.
    device: int
    inode: int
    serial: int = 0  # Set by the scheduler, to tell this region from a later one of the same name.

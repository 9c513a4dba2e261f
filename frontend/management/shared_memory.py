"""Register, status and unregister for clients' shared memory, whatever protocol brought them."""

import os
from typing import Final, NoReturn

from shoal.errors import Code, ShoalError, quote
from shoal.frontend.client_shm.region_files import open_key
from shoal.frontend.scheduler_client.link import Link
from shoal.ipc.messages.commands import RegisterRegion, UnregisterRegion
from shoal.ipc.reports.regions import Region

MAX_NAME_LENGTH: Final = 1024


async def register(link: Link, name: str, key: str, offset: int, size_bytes: int) -> None:
    """Returns once every frontend has the region."""
    link.session().catalog.regions.require_allowed()
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ShoalError(f"a shared memory region needs a name, of 1 to {MAX_NAME_LENGTH} letters")
    subject = f"cannot register shared memory region {quote(name)}"
    if offset < 0 or size_bytes < 1:
        raise ShoalError(f"{subject}: 'offset' must be 0 or more, and 'byte_size' 1 or more")
    descriptor, found = open_key(key, subject)
    try:  # While it is open, no other file can get its inode.
        if offset + size_bytes > found.st_size:
            raise ShoalError(
                f"{subject}: it takes {quote(size_bytes)} bytes at offset {quote(offset)}, "
                f"but key {quote(key)} has only {found.st_size}"
            )
        region = Region(name, key, offset, size_bytes, found.st_dev, found.st_ino)
        await link.ask(RegisterRegion(region))
    finally:
        os.close(descriptor)


async def unregister(link: Link, name: str) -> None:
    """Without a name, all of them. Returns once no frontend will touch the region again."""
    link.session().catalog.regions.require_allowed()
    if len(name) <= MAX_NAME_LENGTH:  # No region has a longer one.
        await link.ask(UnregisterRegion(name))


def status(link: Link, name: str) -> list[Region]:
    return link.session().catalog.regions.status(name)


def check_cuda_status(name: str) -> None:
    """There are never any CUDA regions, so only asking for all of them succeeds."""
    if name:
        message = f"unknown CUDA shared memory region {quote(name)}: it is not registered"
        raise ShoalError(message, Code.NOT_FOUND)


def refuse_cuda(name: str) -> NoReturn:
    raise ShoalError(
        f"cannot register region {quote(name)}: CUDA shared memory is not supported; "
        "use system shared memory, or send the tensors in the request",
        Code.UNSUPPORTED,
    )

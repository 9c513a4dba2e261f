"""Triton's shared memory extension: register, list and unregister clients' regions."""

import os
from typing import Final, NoReturn

from shoal.errors import Code, ShoalError, quote
from shoal.frontend.client_shm.region_files import open_key
from shoal.frontend.scheduler_client.link import SchedulerLink
from shoal.ipc.messages.commands import RegisterRegion, UnregisterRegion
from shoal.ipc.reports.regions import Region

MAX_NAME_LENGTH: Final = 1024


async def register(link: SchedulerLink, name: str, key: str, offset: int, size_bytes: int) -> None:
    """Check the client's file and register the region. Returns once every frontend has it."""
    link.session().catalog.regions.require_allowed()
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ShoalError(f"a shared memory region needs a name, of 1 to {MAX_NAME_LENGTH} letters")
    subject = f"cannot register shared memory region {quote(name)}"
    if offset < 0 or size_bytes < 1:
        raise ShoalError(f"{subject}: 'offset' must be 0 or more, and 'byte_size' 1 or more")
    descriptor, found = open_key(key, subject)
    try:  # The file stays open meanwhile, so that no other file can get its inode.
        if offset + size_bytes > found.st_size:
            raise ShoalError(
                f"{subject}: it takes {quote(size_bytes)} bytes at offset {quote(offset)}, "
                f"but key {quote(key)} has only {found.st_size}"
            )
        region = Region(name, key, offset, size_bytes, found.st_dev, found.st_ino)
        await link.ask(RegisterRegion(region))
    finally:
        os.close(descriptor)


async def unregister(link: SchedulerLink, name: str) -> None:
    """Unregister a region, or all if `name` is empty. Returns once no frontend will touch it."""
    link.session().catalog.regions.require_allowed()
    if len(name) <= MAX_NAME_LENGTH:  # A longer name cannot be registered, so is already gone.
        await link.ask(UnregisterRegion(name))


def status(link: SchedulerLink, name: str) -> list[Region]:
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

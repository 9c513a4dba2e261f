"""The shared memory regions that clients have registered, kept here so that all frontends agree."""

from collections.abc import Callable
from itertools import count

from msgspec.structs import replace

from shoal.errors import Code, quote
from shoal.ipc.messages.base import Failure
from shoal.ipc.reports.regions import MAX_REGIONS, Region
from shoal.scheduler.core.catalog import CatalogPublisher

_Finish = Callable[[Failure | None], None]


class RegionList:
    """Registers and unregisters regions in the catalog.

    A command finishes only when every frontend has seen the catalog, even if it changed nothing.
    Its answer may rest on another client's change, which some frontends have yet to see.
    """

    def __init__(self, catalog: CatalogPublisher) -> None:
        self._catalog = catalog
        self._serials = count(1)  # Tells a region from an earlier one of the same name.

    def register(self, region: Region, finish: _Finish) -> None:
        catalog, failure = self._catalog, None
        subject = f"shared memory region {quote(region.name)}"
        if region.name in catalog.regions:
            message = f"{subject} already in manager: it is already registered"  # Triton's words.
            failure = Failure(message, Code.ALREADY_EXISTS)
        elif len(catalog.regions) >= MAX_REGIONS:
            message = f"cannot register {subject}: the limit is {MAX_REGIONS}; unregister some"
            failure = Failure(message, Code.INVALID_ARG)
        else:
            catalog.publish_region(region.name, replace(region, serial=next(self._serials)))
        catalog.when_seen(lambda: finish(failure))

    def unregister(self, name: str, finish: _Finish) -> None:
        """Unregister one region, or all of them if `name` is empty."""
        catalog = self._catalog
        for one in [name] if name else list(catalog.regions):
            if one in catalog.regions:
                catalog.publish_region(one, None)
        catalog.when_seen(lambda: finish(None))

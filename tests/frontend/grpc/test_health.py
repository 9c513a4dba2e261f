"""The standard gRPC health service."""

import asyncio
from types import SimpleNamespace

from shoal.frontend.grpc.health import HealthHandlers
from shoal.frontend.scheduler_client.catalog import FrontendCatalog


def test_a_watch_reports_each_change_and_ends_when_the_frontend_stops():
    catalog, link = FrontendCatalog(), SimpleNamespace(current=None)
    session, health = (
        SimpleNamespace(catalog=catalog, stalled=False, allocation_error=None),
        HealthHandlers(link),
    )

    async def story():
        stopping = asyncio.Event()
        watch = health.Watch(None, stopping.is_set)

        async def expect(name):
            for response in (await anext(watch), await health.Check(None)):
                assert response.ServingStatus.Name(response.status) == name

        await expect("NOT_SERVING")
        link.current, catalog.ready, catalog.accepting = session, True, True
        await expect("SERVING")
        catalog.ready = False
        await expect("NOT_SERVING")
        catalog.ready = True
        await expect("SERVING")
        session.stalled = True
        await expect("NOT_SERVING")
        session.stalled = False
        await expect("SERVING")
        stopping.set()
        (last,) = [response async for response in watch]
        assert last.status == last.NOT_SERVING

    asyncio.run(story())

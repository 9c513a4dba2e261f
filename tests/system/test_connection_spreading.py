"""Several frontends share the connections evenly."""

import resource
from contextlib import ExitStack

import pytest

from tests.support.clients.raw_http import LIVE, Client
from tests.support.server import Server, wait_for

pytestmark = pytest.mark.slow

FRONTENDS = 3


@pytest.fixture
def server(repository):
    with Server(repository.add("m"), f"--frontends={FRONTENDS}") as server:
        wait_for(lambda: len(server.frontends()) == FRONTENDS, "every frontend")
        yield server


def held(server):
    """Return how many connections each frontend has."""
    return [sum(bool(each.raddr) for each in one.net_connections()) for one in server.frontends()]


def spread_of_a_burst(server, count):
    """Open `count` connections at once, and return how many of them each frontend took."""
    wait_for(lambda: not any(held(server)), "every connection to close")
    with ExitStack() as stack:
        clients = [stack.enter_context(Client(server, LIVE)) for _ in range(count)]
        assert [client.reply().status for client in clients] == [200] * count
        return held(server)


def test_connections_that_are_opened_at_once_are_spread_evenly_after_a_crash_too(server):
    def is_even():  # A busy machine can make a frontend miss its turn, but not every time.
        return spread_of_a_burst(server, 7 * FRONTENDS) == [7] * FRONTENDS

    wait_for(is_even, "an even spread")
    killed = server.frontends()[0]
    killed.kill()
    wait_for(lambda: not killed.is_running(), "the frontend to be reaped")
    wait_for(is_even, "the new frontend to take its share")


def test_a_frontend_without_descriptors_leaves_connections_to_the_others(server):
    wait_for(lambda: all(spread_of_a_burst(server, 2 * FRONTENDS)), "every frontend to listen")
    starved = server.frontends()[0]
    limits = starved.rlimit(resource.RLIMIT_NOFILE)
    starved.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    wait_for(
        lambda: spread_of_a_burst(server, 9) and "cannot accept" in server.log,
        "the error",
    )
    assert spread_of_a_burst(server, 9)[0] == 0
    starved.rlimit(resource.RLIMIT_NOFILE, limits)
    wait_for(lambda: spread_of_a_burst(server, 9)[0], "it to accept again")

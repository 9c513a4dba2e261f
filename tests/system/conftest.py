"""Fixtures for the tests that run real servers.

Starting a server costs about a second of CPU, and starting a worker a quarter of that. So a test
that needs no flags of its own and leaves the server's processes alone takes `server`, and loads
the models that it needs. Only a test of flags, start-up, shutdown or a crash of the server itself
starts a `Server`.
"""

import pytest

from tests.support.servers.action_models import Repository, borrowed, explicit_server


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    """The server that the modules of this folder share. Use it through `borrowed`."""
    with explicit_server(tmp_path_factory.mktemp("shared"), grpc=True) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """The shared server, with no models at the start of the test."""
    with borrowed(shared_server):
        yield shared_server


@pytest.fixture
def repository(tmp_path):
    """An empty repository, for a test that starts a server of its own."""
    return Repository(tmp_path)

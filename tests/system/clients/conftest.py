"""One server for this package, and a client of it in each of tritonclient's four forms."""

import pytest

from tests.system.clients.forms import FORMS, Client
from tests.system.clients.servers import serve


@pytest.fixture(scope="package")
def server():
    with serve() as server:
        yield server


@pytest.fixture(scope="package")
def clients(server):
    clients = {form: Client(form, server) for form in FORMS}
    yield clients
    for client in clients.values():
        client.disconnect()


@pytest.fixture(params=FORMS)
def client(request, clients):
    return clients[request.param]


@pytest.fixture(params=[form for form in FORMS if form.startswith("grpc")])
def grpc_client(request, clients):
    return clients[request.param]

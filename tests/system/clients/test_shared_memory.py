"""System shared memory through each of tritonclient's four forms."""

import uuid
from contextlib import suppress

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException, shared_memory

from tests.support.server import wait_for
from tests.system.clients.servers import differs

ROWS = np.arange(8, dtype=np.int32).reshape(2, 4)
SIZE = ROWS.nbytes


def unregister(client):
    client.unregister_system_shared_memory()


def unregister_patiently(client):
    """Retry until it succeeds, because Triton may hold a region for a moment after its reply."""

    def done():
        with suppress(InferenceServerException):
            unregister(client)
            return True

    wait_for(done, "the region's release")


@pytest.fixture
def key():
    return f"/shoal-test-{uuid.uuid4().hex}"


@pytest.fixture
def region(client, key):
    """A region that is registered as `data`, with room for three tensors.

    The first two are A and B.
    """
    handle = shared_memory.create_shared_memory_region("data", key, 3 * SIZE)
    try:
        shared_memory.set_shared_memory_region(handle, [ROWS * 3, ROWS])
        client.register_system_shared_memory("data", key, 3 * SIZE)
        yield handle
    finally:
        shared_memory.destroy_shared_memory_region(handle)
        differs(shoal=unregister, triton=unregister_patiently)(client)


def inputs_in(client, name, offset=SIZE):
    a, b = (client.module.InferInput(one, ROWS.shape, "INT32") for one in "AB")
    return [a.set_shared_memory(name, SIZE), b.set_shared_memory(name, SIZE, offset)]


def regions(client, status):
    return list(status["regions"].values()) if client.grpc else status


def test_a_region_is_listed_until_it_is_unregistered(client, key, region):
    listed = [{"name": "data", "key": key, "offset": 0, "byte_size": 3 * SIZE}]
    assert regions(client, client.get_system_shared_memory_status()) == listed
    assert regions(client, client.get_system_shared_memory_status("data")) == listed
    client.unregister_system_shared_memory("data")
    assert regions(client, client.get_system_shared_memory_status()) == []
    with client.refusal(404, "NOT_FOUND", "data"):
        client.get_system_shared_memory_status("data")


def test_inputs_and_outputs_pass_through_a_region(client, region):
    shared = client.output("SUM")
    shared.set_shared_memory("data", SIZE, 2 * SIZE)
    outputs = [shared, client.output("DIFF")]
    result = client.infer("add_sub", inputs_in(client, "data"), outputs=outputs)
    written = shared_memory.get_contents_as_numpy(region, np.int32, ROWS.shape, 2 * SIZE).tolist()
    assert written == (ROWS * 4).tolist()
    assert np.array_equal(result.as_numpy("DIFF"), ROWS * 2)


def test_a_region_serves_every_form(clients, region):
    for client in clients.values():
        result = client.infer("add_sub", inputs_in(client, "data"))
        assert np.array_equal(result.as_numpy("SUM"), ROWS * 4)


def test_mistakes_with_regions_are_refused(client, key, region):
    with client.refusal(400, "ALREADY_EXISTS", "data"):
        client.register_system_shared_memory("data", key, SIZE)
    with client.refusal(*differs(shoal=(400, "INVALID_ARGUMENT"), triton=(500, "INTERNAL"))):
        client.register_system_shared_memory("larger", key, 4 * SIZE)
    with client.refusal(404, "NOT_FOUND", "absent"):
        client.infer("add_sub", inputs_in(client, "absent"))
    with client.refusal(400, "INVALID_ARGUMENT"):
        client.infer("add_sub", inputs_in(client, "data", offset=2 * SIZE + 4))


def test_there_are_no_cuda_regions(client):
    client.unregister_cuda_shared_memory()
    assert regions(client, client.get_cuda_shared_memory_status()) == []

"""A message that is like an earlier one gets the answer that it would have got by itself."""

import numpy as np
import pytest
from tritonclient.grpc import service_pb2 as pb

from shoal.config.model import ModelSpec, TensorSpec
from shoal.frontend.client_shm.regions import Regions
from shoal.frontend.grpc.framing import parse_request
from shoal.frontend.grpc.layouts import Layouts
from shoal.frontend.grpc.request import decode_message, names_of
from shoal.frontend.scheduler_client.catalog import TargetVersion
from shoal.ipc.messages.catalog import VersionEntry
from tests.support.clients.grpc_calls import SERVICE, channel, outcome
from tests.support.clients.regions import shm_path_fixture
from tests.support.server import LIMIT_S
from tests.support.servers.action_models import load, option, unload
from tests.support.servers.frontend_models import serving
from tests.support.servers.grpc_models import (
    echo,
    identity,
    parameters,
    tensor,
    write_identity,
)

_KINDS = "UINT8", "INT8", "INT16", "BYTES"
_INPUTS = tuple(TensorSpec(kind, kind, (-1,), optional=True) for kind in _KINDS)
_OUTPUTS = tuple(TensorSpec(f"out_{kind}", kind, (-1,)) for kind in _KINDS)
ECHO = TargetVersion(VersionEntry(1, 1, ModelSpec("echo", "python", 0, _INPUTS, _OUTPUTS)))

# The second is received straight into shared memory.
either_size = pytest.mark.parametrize("size_bytes", [64, 600_000])
shm_path = shm_path_fixture()


def layouts_after(data):
    layouts, given = Layouts(), parse_request(data)
    decoded = decode_message(given, {}, False, ECHO, Regions())
    layouts.remember(data, names_of(given.message), ECHO, decoded)
    return layouts


def pair(first, second):
    return echo(tensor("UINT8", 2), tensor("INT16", 1), raw=[first, second]).SerializeToString()


def test_a_layout_fits_only_if_no_byte_but_those_of_the_tensors_has_changed():
    data = pair(b"\xf0\xf1", b"\xf2\xf3")
    layouts = layouts_after(data)
    assert layouts.find(other := pair(b"ab", b"cd")).decode(other).contents == [b"ab", b"cd"]
    for index, byte in enumerate(data):
        changed = data[:index] + bytes([byte ^ 1]) + data[index + 1 :]
        assert (layouts.find(changed) is not None) == (byte >= 0xF0)


@pytest.mark.parametrize(
    "message",
    [
        echo(tensor("BYTES", 1), raw=[b"\1\0\0\0a"]),
        echo(tensor("INT8", 1), raw=[b"a"], id="1"),
        echo(tensor("INT8", 1), raw=[b"a"], parameters=parameters(sequence_id=1)),
        echo(tensor("INT8", 1, contents={"int_contents": [1]})),
    ],
    ids=["strings", "id", "parameters", "typed"],
)
def test_a_message_that_needs_more_than_its_tensors_found_has_no_layout(message):
    data = message.SerializeToString()
    assert layouts_after(data).find(data) is None


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--model-control-mode=explicit", "--load-model=echo", "--allow-client-shm=true"]
    flags += ["--cache-config=local,size=16777216", "--grpc-header-forward-pattern=^x-"]
    with serving(tmp_path_factory.mktemp("m"), ["echo", "stats"], *flags, grpc=True) as server:
        yield server


@pytest.fixture
def client(server):
    reload(server)
    with channel(server.grpc_url) as own:
        yield own


def reload(server, datatype="UINT8", rest=""):
    write_identity(server.folder / "models", datatype, rest)
    assert load(server, "m").status == 200


def infer(client, message, **options):
    call = client.unary_unary(f"{SERVICE}/ModelInfer", None, pb.ModelInferResponse.FromString)
    return call(message.SerializeToString(), timeout=LIMIT_S, **options)


def assert_echoes(client, size_bytes, count=3):
    """Send messages that differ only in their tensor, and return the versions that answered."""
    tensors = [np.random.default_rng(seed).bytes(size_bytes) for seed in range(count)]
    responses = [infer(client, identity(one)) for one in tensors]
    assert [one.raw_output_contents[0] for one in responses] == tensors
    return [one.model_version for one in responses]


def refusal(client, message):
    return outcome(client, "ModelInfer", message.SerializeToString())


@pytest.mark.slow
@either_size
def test_a_change_outside_the_tensor_is_noticed(client, size_bytes):
    for version in "1", "2", "1", "1":
        message = identity(bytes(size_bytes), model_version=version)
        assert infer(client, message).model_version == version
    message.inputs[0].shape[0] += 1
    assert f"needs {size_bytes + 1}" in refusal(client, message)[1]


@pytest.mark.slow
@either_size
def test_a_reload_has_the_same_message_checked_again(server, client, size_bytes):
    message = identity(bytes(size_bytes))
    assert_echoes(client, size_bytes)
    reload(server, "INT8")
    assert ["expects 'INT8'" in refusal(client, message)[1] for _ in range(2)] == [True, True]
    reload(server)
    assert_echoes(client, size_bytes)
    unload(server, "m")
    assert refusal(client, message)[0] == "NOT_FOUND"


@pytest.mark.slow
@either_size
def test_a_cache_that_a_reload_brings_tells_the_tensors_apart(server, client, size_bytes):
    assert_echoes(client, size_bytes)
    reload(server, rest="response_cache { enable: true }")
    before = server.statistics("m")["inference_stats"]["cache_hit"]["count"]
    assert_echoes(client, size_bytes)
    assert_echoes(client, size_bytes)
    assert server.statistics("m")["inference_stats"]["cache_hit"]["count"] == before + 3


@pytest.mark.slow
@either_size
def test_like_messages_take_their_turns_in_a_traffic_split(server, client, size_bytes):
    reload(server, rest=option("traffic", "1=50,2=50"))
    assert sorted(assert_echoes(client, size_bytes, 6)) == list("111222")


@pytest.mark.slow
def test_forwarded_metadata_is_that_of_each_call(server, client):
    assert load(server, "stats").status == 200
    given = {"name": "x", "datatype": "INT32", "shape": [1]}
    message = pb.ModelInferRequest(model_name="stats", inputs=[given], raw_input_contents=[b"1234"])
    for metadata in [], [("x-a", "b")], []:
        told = infer(client, message, metadata=metadata).raw_output_contents[0]
        assert (b"x-a" in told) == bool(metadata)


@pytest.mark.slow
@pytest.mark.parametrize("is_input", [True, False], ids=["input", "output"])
def test_a_region_is_looked_up_for_each_message(server, client, shm_path, is_input):
    window = parameters(shared_memory_region="r", shared_memory_byte_size=2)
    message = echo(tensor("UINT8", 2), raw=[b"" if is_input else b"ab"])
    place = (message.inputs if is_input else message.outputs)[0]
    place.MergeFrom(type(place)(parameters=window))
    for content in b"cd", b"ef":
        (path := shm_path()).write_bytes(content)
        body = {"key": path.name, "byte_size": 2}
        assert server.post("/v2/systemsharedmemory/region/r/register", body).status == 200
        found = infer(client, message).raw_output_contents[0], path.read_bytes()
        assert found == ((content, content) if is_input else (b"", b"ab"))
        server.post("/v2/systemsharedmemory/unregister")
        assert refusal(client, message)[0] == "NOT_FOUND"

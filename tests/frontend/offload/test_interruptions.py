"""What may happen while a helper has a job. The tests hold it there by suspending the helper."""

import json
import signal
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import grpc
import psutil
import pytest
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from shoal.frontend.grpc.framing import field_head
from shoal.frontend.inference.costs import MAX_INLINE_TEXT_BYTES
from shoal.frontend.offload.process import MAX_UNPLACED_BYTES
from tests.support.clients.grpc_calls import channel
from tests.support.clients.raw_http import Client, exchange, post, post_binary
from tests.support.peak_memory import peak_bytes, reset_peak
from tests.support.server import LIMIT_S, Server, alive, tensor, wait_for
from tests.support.servers.action_models import load, option, unload
from tests.support.servers.grpc_models import identity, open_stream, parameters, write_identity

pytestmark = pytest.mark.slow

MIB = 1 << 20
PATH = "/v2/models/m/infer"
BUDGET_BYTES = 40 * MIB
SMALLEST_ARENAS_BYTES = MIB  # What the processes keep when all their blocks are free.


def large(size_bytes=2 * MAX_INLINE_TEXT_BYTES, path=PATH):
    body = json.dumps({"inputs": [tensor("INPUT0", "UINT8", [1], [7])]}).encode()
    return post(path, body.ljust(size_bytes))


LARGE_REPLY = post_binary(PATH, "INPUT0", bytes(MIB))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    models = write_identity(tmp_path_factory.mktemp("models"))
    flags = ["--model-control-mode=explicit", "--load-model=m", f"--shm-budget={64 * MIB}"]
    flags += ["--access-log=true"]
    flags += [f"--max-buffered-bytes={BUDGET_BYTES}", f"--http-max-input-size={BUDGET_BYTES}"]
    with Server(models, *flags, grpc=True) as server:
        server.models = models
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def server(shared):
    """Afterwards it must still serve, and have neither a block nor a byte of its budget in use."""
    yield shared
    write_identity(shared.models)
    assert load(shared, "m").status == 200
    wait_for(lambda: shared.shared_bytes() < SMALLEST_ARENAS_BYTES, "every block to be free")
    assert exchange(shared, large(BUDGET_BYTES)).outputs == {"OUTPUT0": [7]}


def has_unread_job(helper):
    """A job's descriptors wait in the helper's socket until it reads them."""
    descriptor = helper.cmdline()[-2]
    return "scm_fds: 0" not in Path(f"/proc/{helper.pid}/fdinfo/{descriptor}").read_text()


@contextmanager
def suspended_helpers(server):
    """Yield a function that waits until one of the helpers has been sent a job, and returns it."""
    assert exchange(server, large()).status == 200
    helpers = server.helpers()
    for helper in helpers:
        helper.suspend()
    try:
        yield lambda: wait_for(lambda: next(filter(has_unread_job, helpers), None), "the job")
    finally:
        for helper in helpers:
            with suppress(psutil.NoSuchProcess):
                helper.resume()


@contextmanager
def in_helper(server, request):
    """Yield a client whose request is with a suspended helper, and that helper."""
    with suspended_helpers(server) as busy_helper, Client(server, request) as client:
        yield client, busy_helper()


@pytest.fixture
def stub(server):
    with channel(server.grpc_url) as own:
        yield GRPCInferenceServiceStub(own)


def large_message(request_id="large"):
    """Return a gRPC request whose input has so large an unknown field that it needs a helper."""
    message = identity(b"a", id=request_id)
    message.inputs[0].MergeFromString(field_head(15, MIB) + bytes(MIB))
    return message


TOP_CLASS = [{"name": "OUTPUT0", "parameters": parameters(classification=1)}]
either_grpc_direction = pytest.mark.parametrize(
    "message",
    [large_message(), identity(bytes(MIB), id="large", outputs=TOP_CLASS)],
    ids=["request", "reply"],
)
either_direction = pytest.mark.parametrize("sent", [large(), LARGE_REPLY], ids=["request", "reply"])


@either_direction
def test_a_helper_that_is_killed_fails_only_its_request(server, sent):
    with in_helper(server, sent) as (client, helper):
        assert server.infer("m", tensor("INPUT0", "UINT8", [1], [1])).status == 200
        helper.kill()
        reply = client.reply()
        assert (reply.status, "its codec helper died" in reply.error) == (500, True)
        client.send(sent)
        for other in server.helpers():
            other.resume()
        assert client.reply().status == 200


@pytest.mark.parametrize(
    "sent",
    [large(), LARGE_REPLY, large(path="/v2/models/m/generate")],
    ids=["request", "reply", "generate"],
)
def test_the_job_of_a_client_that_leaves_is_ended(server, sent):
    with in_helper(server, sent) as (client, helper):
        before = server.statistics("m")["inference_count"]
        client.close()
        wait_for(lambda: not alive(helper), "the helper to be killed")
        assert server.statistics("m")["inference_count"] == before


@either_grpc_direction
def test_a_helper_that_is_killed_fails_only_its_grpc_call(server, stub, message):
    with suspended_helpers(server) as busy_helper:
        call = stub.ModelInfer.future(message, timeout=LIMIT_S)
        helper = busy_helper()
        assert stub.ModelInfer(identity(b"b"), timeout=LIMIT_S).raw_output_contents == [b"b"]
        helper.kill()
        assert call.code() == grpc.StatusCode.INTERNAL
        assert "its codec helper died" in call.details()
    assert stub.ModelInfer(message, timeout=LIMIT_S).id == "large"


@either_grpc_direction
def test_a_helper_that_is_killed_fails_only_its_request_of_a_stream(server, stub, message):
    with suspended_helpers(server) as busy_helper, open_stream(stub) as (send, call):
        for one in identity(b"a", id="before"), message, identity(b"b", id="after"), None:
            send(one)
        busy_helper().kill()
        found = [(one.infer_response.id, "helper died" in one.error_message) for one in call]
    assert found == [("before", False), ("large", True), ("after", False)]


@either_grpc_direction
@pytest.mark.parametrize("in_stream", [False, True])
def test_the_job_of_a_cancelled_grpc_call_is_ended_and_logged(server, stub, message, in_stream):
    logged = len(server.log)
    with suspended_helpers(server) as busy_helper:
        if in_stream:
            call = stub.ModelStreamInfer(iter([message, message]), timeout=LIMIT_S)
        else:
            call = stub.ModelInfer.future(message, timeout=LIMIT_S)
        helper = busy_helper()
        call.cancel()
        wait_for(lambda: not alive(helper), "the helper to be killed")
    (record,) = [line for line in server.log[logged:].splitlines() if "CANCELLED" in line]
    assert "request_id=large" in record


def test_a_grpc_request_is_checked_against_the_release_that_a_reload_brings(server, stub):
    with suspended_helpers(server) as busy_helper:
        call = stub.ModelInfer.future(large_message(), timeout=LIMIT_S)
        busy_helper()
        write_identity(server.models, "INT8")
        assert load(server, "m").status == 200
    assert "expects 'INT8'" in call.details()


def test_outputs_are_not_reused_while_a_helper_may_read_them(server):
    with in_helper(server, LARGE_REPLY) as (client, helper):
        ones = post_binary(PATH, "INPUT0", b"\1" * MIB, parameters={"binary_data_output": True})
        assert [exchange(server, ones).status for _ in range(10)] == [200] * 10
        helper.resume()
        assert set(client.reply().outputs["OUTPUT0"]) == {0}


def test_a_request_is_checked_against_the_release_that_a_reload_brings(server):
    with in_helper(server, large()) as (client, helper):
        write_identity(server.models, "INT8")
        assert load(server, "m").status == 200
        helper.resume()
        assert "has datatype 'UINT8', but model 'm' expects 'INT8'" in client.reply().error


def test_a_request_whose_model_is_unloaded_meanwhile_is_told_so(server):
    with in_helper(server, large()) as (client, helper):
        unload(server, "m")
        helper.resume()
        assert client.reply().status == 404


def test_large_requests_take_their_turns_in_a_traffic_split(server):
    write_identity(server.models, rest=option("traffic", "1=50,2=50"))
    assert load(server, "m").status == 200
    versions = Counter(exchange(server, large()).json["model_version"] for _ in range(6))
    assert versions == {"1": 3, "2": 3}


def test_a_body_that_waits_for_a_helper_stays_charged(server):
    size_bytes = BUDGET_BYTES // 4
    with in_helper(server, large(size_bytes)) as (client, helper):
        refusal = exchange(server, large(BUDGET_BYTES - size_bytes + 1))
        assert (refusal.status, "--max-buffered-bytes" in refusal.error) == (503, True)
        helper.resume()
        assert client.reply().status == 200


def test_tensors_that_do_not_fit_shared_memory_are_refused_and_counted(server):
    write_identity(server.models, "INT64")
    assert load(server, "m").status == 200
    count = 5 * MIB  # Inputs may take 32 MiB.
    body = b'{"inputs":[{"name":"INPUT0","datatype":"INT64","shape":[%d],"data":[%s0]}]}'
    reply = server.post(PATH, body % (count, b"0," * (count - 1)))
    assert (reply.status, "shared memory is full" in reply.error) == (503, True)
    series = 'shoal_refusals_total{cause="memory",model="m",version="2"}'
    wait_for(lambda: server.metrics()[series] == 1, "the refusal to be counted")


def test_vast_tensors_that_do_not_fit_shared_memory_never_reach_the_frontend(server, stub):
    write_identity(server.models, "INT64")
    assert load(server, "m").status == 200
    count = MAX_UNPLACED_BYTES // 8 + 1
    message = pb.ModelInferRequest(model_name="m", model_version="1")
    given = message.inputs.add(name="INPUT0", datatype="INT64", shape=[count])
    given.contents.MergeFromString(field_head(3, count) + bytes(count))
    (frontend,) = server.frontends()
    before_bytes = reset_peak(frontend.pid)
    call = stub.ModelInfer.future(message, timeout=LIMIT_S, compression=grpc.Compression.Gzip)
    assert call.code() == grpc.StatusCode.UNAVAILABLE
    assert "shared memory is full" in call.details()
    assert peak_bytes(frontend.pid) - before_bytes < MAX_UNPLACED_BYTES // 4
    series = 'shoal_refusals_total{cause="memory",model="m",version="1"}'
    wait_for(lambda: server.metrics()[series] == 1, "the refusal to be counted")


def test_an_idle_helper_maps_no_segment(server):
    assert exchange(server, LARGE_REPLY).status == exchange(server, large()).status == 200
    maps = [Path(f"/proc/{helper.pid}/maps") for helper in server.helpers()]
    assert maps
    wait_for(lambda: all("/dev/shm/" not in one.read_text() for one in maps), "them to be unmapped")


def test_a_helper_dies_with_its_frontend(server):
    with in_helper(server, large()) as (_, helper):
        helper.parent().kill()
        wait_for(lambda: not alive(helper), "the helper's end")
    wait_for(server.ready, "the next frontend")


@either_direction
def test_a_stop_waits_for_the_job(tmp_path, sent):
    with Server(write_identity(tmp_path)) as server, in_helper(server, sent) as (client, helper):
        (frontend,) = server.frontends()
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: all(one.raddr for one in frontend.net_connections()), "the ports to close")
        helper.resume()
        assert client.reply().status == 200
        assert server.process.wait(LIMIT_S) == 0
        wait_for(lambda: not alive(helper), "the helper's end")


def test_a_job_outlasts_its_scheduler(tmp_path):
    models, folder = write_identity(tmp_path / "models"), tmp_path / "run"
    with ExitStack() as stack:

        def start_scheduler():
            scheduler = stack.enter_context(Server(models, command="scheduler", folder=folder))
            wait_for(lambda: server.ready("m"), "the scheduler")
            return scheduler

        server = stack.enter_context(Server(None, command="frontend", folder=folder, ready=False))
        scheduler = start_scheduler()
        for is_replaced, status in [(True, 200), (False, 503)]:
            with in_helper(server, large()) as (client, helper):
                assert helper not in server.frontends()
                scheduler.descendants()
                scheduler.process.kill()
                wait_for(lambda: not server.ready(), "the loss to be noticed")
                if is_replaced:
                    scheduler = start_scheduler()
                helper.resume()
                assert client.reply().status == status
        assert "Traceback" not in server.log

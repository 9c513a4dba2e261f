"""gRPC through restarts, by itself, with its tuning flags, and behind HAProxy."""

import socket
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import grpc
import pytest
from tritonclient.grpc import service_pb2 as pb

from tests.support.clients import http2
from tests.support.clients.certificates import Certificates
from tests.support.clients.grpc_calls import (
    answers,
    ask,
    channel,
    infer,
    load,
    order,
    outcome,
    wait_for_more,
)
from tests.support.server import HOST, LIMIT_S, Server, wait_for
from tests.support.servers import probes
from tests.support.servers.probes import later
from tests.system.fleet.balancer import Fleet
from tests.system.test_grpc import stop_under_load, wait_for_listeners

pytestmark = pytest.mark.fleet
repository = probes.repository


def test_the_built_in_worker_class_stops_without_failing_a_call(repository):
    flags = "--frontends=2", "--http-worker=asgi"
    with Server(repository.add("m").add("slow"), *flags, grpc=True) as server:
        wait_for_listeners(server, 2)
        stop_under_load(server, repository)


def test_a_drain_a_reload_and_a_replaced_frontend_fail_no_call(repository):
    with Server(repository.add("m"), "--frontends=2", grpc=True) as server:
        with load(server.grpc_url, order("m")) as tally:
            repository.program("m", probes.SECOND_EDITION)
            for command in ("drain", "reload", "undrain"):
                assert server.command(command).returncode == 0
                wait_for_more(tally)
            for frontend in wait_for_listeners(server, 2):
                frontend.terminate()
                probes.wait_until_gone([frontend])
                wait_for_listeners(server, 2)
                wait_for_more(tally)
        assert tally.keys() == {"OK"}


def test_frontends_outlast_their_scheduler(repository, tmp_path):
    folder = tmp_path / "run"
    front = Server(None, command="frontend", folder=folder, ready=False, grpc=True)
    with front, channel(front.grpc_url) as client:
        wait_for_listeners(front, 1)
        absent = "UNAVAILABLE", "the scheduler is not running"
        assert outcome(client, "ModelInfer", order("m")) == absent
        for _ in range(2):
            with Server(repository.add("m"), command="scheduler", folder=folder) as back:
                wait_for(front.ready, "readiness")
                assert ask(client, "m").model == "m"
                back.process.kill()
                wait_for(lambda: outcome(client, "ModelInfer", order("m")) == absent, "the loss")
            assert outcome(client, "ServerLive")[0] == "OK"


@pytest.mark.parametrize("worker", ["shoal", "asgi"])
def test_grpc_alone_with_tls(repository, tmp_path, worker):
    files = Certificates(tmp_path)
    flags = ["--allow-http=false", "--allow-metrics=false", f"--http-worker={worker}"]
    flags += ["--grpc-use-ssl=1", f"--grpc-server-cert={files.cert}"]
    flags += [f"--grpc-server-key={files.key}", f"--grpc-root-cert={files.root}"]
    with closing(Server(repository.add("m"), *flags, grpc=True)) as server:
        url = server.wait_for_log(r"gRPC +(\S+)")[1]
        credentials = grpc.ssl_channel_credentials(files.root.read_bytes())
        wait_for(lambda: answers(url, "ModelInfer", order("m"), credentials), "an answer")
        assert not answers(url)
        server.process.terminate()
        assert server.process.wait(LIMIT_S) == 0


def test_a_bad_key_stops_the_start(repository, tmp_path):
    files = Certificates(tmp_path)
    flags = "--grpc-use-ssl=1", f"--grpc-server-cert={files.cert}"
    with closing(
        Server(repository, *flags, f"--grpc-server-key={files.root}", grpc=True)
    ) as server:
        assert server.process.wait(LIMIT_S) == 1
        assert f"--grpc-server-key {files.root} holds no private key" in server.log


def test_a_guarded_server_keeps_grpc_off_and_unloaded(repository):
    with Server(repository, "--http-restricted-api=logging:key=value", grpc=None) as server:
        assert "gRPC is off" in server.log
        (frontend,) = server.frontends()
        assert "cygrpc" not in Path(f"/proc/{frontend.pid}/maps").read_text()


@contextmanager
def relay(port):
    """Yields an address that leads to the port, and the sizes of what has come back."""
    sizes = []

    def copy(source, target, seen):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                seen.append(len(data))
                target.sendall(data)

    def run():
        with listener.accept()[0] as near, socket.create_connection((HOST, port)) as far:
            later(copy, far, near, sizes)
            copy(near, far, [])

    with socket.create_server((HOST, 0)) as listener:
        threading.Thread(target=run, daemon=True).start()
        yield f"{HOST}:{listener.getsockname()[1]}", sizes


def frames(port):
    """The kinds of frame that a client is sent, if it says hello and then nothing, to the end."""
    hello = http2.PREFACE + http2.ACKNOWLEDGEMENT
    with closing(http2.Connection(port, hello, limit_s=10)) as connection:
        yield from (frame.kind for frame in connection.frames())


def test_compression_and_keep_alive(repository):
    flags = ["--grpc-infer-response-compression-level=high", "--grpc-keepalive-time=200"]
    flags += ["--grpc-keepalive-timeout=1000", "--grpc-keepalive-permit-without-calls=1"]
    with Server(repository.add("m"), *flags, grpc=True) as server:
        only_identity = [("grpc.compression_enabled_algorithms_bitset", 1)]
        for options in ([], only_identity):
            with relay(server.grpc_port) as (url, sizes), channel(url, options=options) as client:
                assert ask(client, "m", "echo " + "x" * 100_000).result == "x" * 100_000
                assert (sum(sizes) > 100_000) is bool(options)
        assert http2.PING in list(frames(server.grpc_port))


def test_an_old_connection_is_sent_away(repository):
    flags = "--grpc-max-connection-age=200", "--grpc-max-connection-age-grace=200"
    with Server(repository, *flags, grpc=True) as server:
        assert http2.GOAWAY in frames(server.grpc_port)


def test_a_rolling_restart_behind_haproxy_fails_no_call(tmp_path):
    request = pb.ModelInferRequest(model_name="even", raw_input_contents=[bytes(4)])
    request.inputs.add(name="x", datatype="INT32", shape=[1, 1])
    data = request.SerializeToString()
    with ExitStack() as stack:
        fleet = Fleet(tmp_path, stack, grpc=True)
        url = f"{HOST}:{fleet.grpc_port}"
        with channel(url) as client:
            named = [("x-sequence-id", "7")]
            assert len({infer(client, data, metadata=named) for _ in range(8)}) == 1
        with load(url, data, clients=4, answer=str) as tally:
            wait_for(lambda: tally["a"] and tally["b"], "both servers to answer")
            fleet.servers["a"].process.terminate()
            assert fleet.servers["a"].process.wait(LIMIT_S) == 0
            fleet.start("a")
            before = tally["a"]
            wait_for(lambda: tally["a"] > before, "the server to come back")
        assert tally.keys() == {"a", "b"}

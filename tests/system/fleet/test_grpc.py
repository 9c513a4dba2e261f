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
    action_request,
    answers,
    ask,
    channel,
    infer,
    load,
    outcome,
    wait_for_listeners,
    wait_for_more,
)
from tests.support.server import HOST, LIMIT_S, Server, in_thread, wait_for
from tests.support.servers import action_models
from tests.system.fleet.balancer import Fleet

pytestmark = pytest.mark.fleet


def test_a_drain_a_reload_and_a_replaced_frontend_fail_no_call(repository):
    with Server(repository.add("m"), "--frontends=2", grpc=True) as server:
        with load(server.grpc_url, action_request("m")) as counts:
            repository.write_code("m", action_models.SECOND_REVISION)
            for command in ("drain", "reload", "undrain"):
                assert server.command(command).returncode == 0
                wait_for_more(counts)
            for frontend in wait_for_listeners(server, 2):
                frontend.terminate()
                action_models.wait_until_gone([frontend])
                wait_for_listeners(server, 2)
                wait_for_more(counts)
        assert counts.keys() == {"OK"}


def test_frontends_outlast_their_scheduler(repository, tmp_path):
    folder = tmp_path / "run"
    front = Server(None, command="frontend", folder=folder, ready=False, grpc=True)
    with front, channel(front.grpc_url) as client:
        wait_for_listeners(front, 1)
        absent = "UNAVAILABLE", "the scheduler is not running"
        assert outcome(client, "ModelInfer", action_request("m")) == absent
        for _ in range(2):
            with Server(repository.add("m"), command="scheduler", folder=folder) as back:
                wait_for(front.ready, "readiness")
                assert ask(client, "m").model == "m"
                back.process.kill()
                wait_for(
                    lambda: outcome(client, "ModelInfer", action_request("m")) == absent, "the loss"
                )
            assert outcome(client, "ServerLive")[0] == "OK"


def test_grpc_alone_with_tls(repository, tmp_path):
    files = Certificates(tmp_path)
    flags = ["--allow-http=false", "--allow-metrics=false"]
    flags += ["--grpc-use-ssl=1", f"--grpc-server-cert={files.cert}"]
    flags += [f"--grpc-server-key={files.key}", f"--grpc-root-cert={files.root}"]
    with closing(Server(repository.add("m"), *flags, grpc=True)) as server:
        url = server.wait_for_log(r"gRPC +(\S+)")[1]
        credentials = grpc.ssl_channel_credentials(files.root.read_bytes())
        wait_for(lambda: answers(url, "ModelInfer", action_request("m"), credentials), "an answer")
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
        assert "ngh2" not in Path(f"/proc/{frontend.pid}/maps").read_text()


@contextmanager
def relay(port):
    """Yield an address that forwards to the port, and a list of the sizes of what comes back."""
    sizes = []

    def copy(source, target, seen):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                seen.append(len(data))
                target.sendall(data)

    def run():
        with listener.accept()[0] as near, socket.create_connection((HOST, port)) as far:
            in_thread(copy, far, near, sizes)
            copy(near, far, [])

    with socket.create_server((HOST, 0)) as listener:
        threading.Thread(target=run, daemon=True).start()
        yield f"{HOST}:{listener.getsockname()[1]}", sizes


def frames(port):
    """Yield the kind of each frame that a silent client is sent, until the server hangs up."""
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
        with load(url, data, clients=4, answer=str) as counts:
            wait_for(lambda: counts["a"] and counts["b"], "both servers to answer")
            fleet.servers["a"].process.terminate()
            assert fleet.servers["a"].process.wait(LIMIT_S) == 0
            fleet.start("a")
            before = counts["a"]
            wait_for(lambda: counts["a"] > before, "the server to come back")
        assert counts.keys() == {"a", "b"}

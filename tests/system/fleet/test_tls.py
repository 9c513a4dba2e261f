"""Mutual TLS on the HTTP port."""

import json
import signal
import socket
import ssl
import sys
from contextlib import closing, suppress

import numpy as np
import psutil
import pytest
import tritonclient.http as triton
import trustme

from tests.support.clients.certificates import Certificates
from tests.support.clients.raw_http import (
    ECHO,
    LIVE,
    Client,
    exchange,
    head,
    integers,
    post,
    post_binary,
)
from tests.support.server import HOST, Server, wait_for
from tests.support.servers.frontend_models import Gate, connections, serving

pytestmark = pytest.mark.fleet

LIMIT = 8
GATED = "/v2/models/gated/infer"
LARGE = np.random.default_rng(0).bytes(12 << 20)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    certificates = Certificates(folder)
    flags = [*certificates.flags(mutual=True), "--http-max-input-size=16MiB"]
    flags += [f"--http-max-connections={LIMIT}", "--http-read-timeout-secs=2"]
    tls = certificates.context()
    with serving(folder, ["echo", "gated"], *flags, tls=tls) as server:
        server.certificates = certificates
        yield server


def connect(server):
    return socket.create_connection((HOST, server.port), timeout=20)


def first_bytes(server, context):
    with connect(server) as plain, context.wrap_socket(plain, server_hostname=HOST) as secure:
        secure.sendall(LIVE)
        return secure.recv(12)


def test_the_banner_says_https_and_metrics_stay_plain(server):
    assert f"https://{HOST}:{server.port}\n" in server.log
    assert f"http://{HOST}:{server.metrics_port}/metrics" in server.log
    assert server.metrics()


def test_tritonclient_infers(server):
    values = np.frombuffer(LARGE, np.uint8)
    given = triton.InferInput("UINT8", values.shape, "UINT8").set_data_from_numpy(values)
    options = {"ssl": True, "ssl_context_factory": lambda **_: server.tls}
    with triton.InferenceServerClient(f"localhost:{server.port}", **options) as client:
        assert client.infer("echo", [given]).as_numpy("out_UINT8").tobytes() == LARGE


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_only_a_client_with_a_certificate_of_the_authority_is_served(server, version):
    known, anonymous, stranger = map(server.certificates.context, (True, False, False))
    trustme.CA().issue_cert("client").configure_cert(stranger)
    for context in (known, anonymous, stranger):
        context.minimum_version = context.maximum_version = version
    assert first_bytes(server, known) == b"HTTP/1.1 200"
    for context in (anonymous, stranger):
        with pytest.raises(ssl.SSLError, match="alert"):
            first_bytes(server, context)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tls_before_1_2_is_refused(server):
    context = server.certificates.context()
    context.set_ciphers("ALL:@SECLEVEL=0")
    context.minimum_version = context.maximum_version = ssl.TLSVersion.TLSv1_1
    with pytest.raises(ssl.SSLError, match="alert protocol version"):
        first_bytes(server, context)


def test_plain_http_is_neither_answered_nor_logged(server):
    log = server.log
    for _ in range(20):
        with connect(server) as plain:
            plain.sendall(LIVE)
            assert b"HTTP" not in plain.recv(100)
    assert server.ready()
    assert server.log == log


def test_a_handshake_has_a_time_limit_and_a_finished_one_has_not(server):
    with Client(server) as finished, connect(server) as stalled:
        stalled.sendall(b"\x16\x03\x01")
        with suppress(ConnectionResetError):
            assert stalled.recv(1) == b""
        finished.send(LIVE)
        assert finished.reply().status == 200


def test_unfinished_handshakes_count_as_connections(server):
    silent = [connect(server) for _ in range(3 * LIMIT)]
    assert server.ready()
    assert len(connections(server)) <= LIMIT
    for one in silent:
        one.close()


def test_pipelined_requests_are_all_answered_in_order(server):
    with Client(server, b"".join(post(ECHO, integers(n, *[0] * 500)) for n in range(40))) as client:
        assert [client.reply().outputs["out_INT32"][0] for _ in range(40)] == list(range(40))


def test_a_stream_ends_properly(server):
    reply = server.post("/v2/models/echo/generate_stream", {"INT32": 7})
    assert json.loads(reply.body.removeprefix(b"data: "))["out_INT32"] == 7


def test_a_large_last_reply_is_sent_whole_and_ends_with_close_notify(server):
    request = post_binary(ECHO, "UINT8", LARGE, parameters={"binary_data_output": True})
    with Client(server) as client:
        client.socket.suppress_ragged_eofs = False
        client.send(request.replace(b"Host: test", b"Host: test\r\nConnection: close", 1))
        assert client.reply().body.endswith(LARGE)
        assert client.socket.recv(1) == b""


def test_a_client_that_is_still_sending_hears_the_refusal(server):
    assert exchange(server, post(ECHO, bytes(20 << 20))).status == 413


@pytest.mark.parametrize("close_notify", [True, False])
def test_a_hang_up_cancels_a_queued_request(server, close_notify):
    with Gate(server) as gate, Client(server, post_binary(GATED, "x", b"\1", id="a")) as first:
        wait_for(lambda: gate.calls)
        with Client(server, post_binary(GATED, "x", b"\1", id="b")) as second:
            gate.wait_for_queue(1)
            if close_notify:
                second.socket.unwrap()
        gate.wait_for_queue(0)
        gate.open()
        assert first.reply().status == 200
        assert gate.calls == ["a"]


def test_a_restart_takes_up_a_renewed_certificate_and_finishes_what_was_begun(tmp_path):
    certificates = Certificates(tmp_path)
    flags = certificates.flags()
    tls = certificates.context(identified=False)

    def presented():
        with Client(server) as client:
            return client.socket.getpeercert(binary_form=True)

    def replace_frontend():
        (frontend,) = server.frontends()
        frontend.send_signal(signal.SIGTERM)
        return lambda: wait_for(lambda: frontend not in server.frontends())

    with Server(None, *flags, command="frontend", ready=False, tls=tls) as server:
        first = presented()
        certificates.key.write_text("half-way")
        replace_frontend()()
        assert presented() == first
        server.wait_for_log("holds no private key.*keeping the certificates")

        renewed = certificates.renew()
        begun = head("/v2/health/live", "Content-Length: 2", method="GET") + b"a"
        with Client(server, LIVE) as idle, Client(server, LIVE + begun) as sending:
            assert idle.reply().status == sending.reply().status == 200
            wait_until_gone = replace_frontend()
            sending.send(b"b")
            assert sending.reply().status == 200
            wait_until_gone()  # Though neither client has sent close_notify.
        assert presented() == renewed


@pytest.mark.parametrize("command", ["serve", "frontend"])
def test_a_bad_file_stops_the_start(tmp_path, command):
    certificates = Certificates(tmp_path)
    flags = [*certificates.flags(), f"--http-server-key={certificates.client}"]
    with closing(Server(tmp_path, *flags, command=command)) as server:
        assert server.process.wait(60) == 1
        assert server.log.startswith(f"shoal: --http-server-key {certificates.client} is not the")


_ACTIVATOR = f"""
import os, socket, sys
for number in (3, 4):
    descriptor = socket.create_server(("{HOST}", 0)).detach()
    assert descriptor == number
    os.set_inheritable(descriptor, True)
os.environ.update(LISTEN_PID=str(os.getpid()), LISTEN_FDS="2", LISTEN_FDNAMES="http:metrics")
os.execv(sys.argv[1], sys.argv[1:])
"""


def test_sockets_that_are_passed_in_as_systemd_does_get_tls_too(tmp_path):
    certificates = Certificates(tmp_path)
    flags = certificates.flags()
    options = {"launcher": [sys.executable, "-c", _ACTIVATOR], "tls": certificates.context()}
    with Server(None, *flags, command="frontend", ready=False, **options) as server:
        listening = {one.laddr.port for one in psutil.Process(server.pid).net_connections()}
        assert listening == {server.port, server.metrics_port}
        assert server.get("/v2/health/live").status == 200
        assert server.request("GET", "/v2", port=server.metrics_port).status == 404

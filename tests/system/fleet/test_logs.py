"""Logging that needs a server for each test: other destinations, the access log, and floods."""

import json
import re
import signal
import socket
import sys
from contextlib import closing

import pytest

from tests.support.server import HOST, LIMIT_S, Server, wait_for
from tests.support.servers.action_models import Repository, send
from tests.support.servers.logging_models import FORGED_LOG_LINES, LOGGING_ACTIONS, JsonServer

pytestmark = pytest.mark.fleet

# Runs the server as systemd would: both streams on one socket, which JOURNAL_STREAM names.
_JOURNAL = """import os, socket, sys
stream = socket.socket(socket.AF_UNIX)
stream.connect(sys.argv[1])
for descriptor in (1, 2):
    os.dup2(stream.fileno(), descriptor)
os.environ["JOURNAL_STREAM"] = "{0.st_dev}:{0.st_ino}".format(os.fstat(2))
os.execv(sys.argv[2], sys.argv[2:])
"""


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path).add("m", code=LOGGING_ACTIONS)


def test_the_journal_gets_priorities_and_may_stop_reading(repository, tmp_path):
    path = str(tmp_path / "journal")
    with socket.create_server(path, family=socket.AF_UNIX) as journal:
        journal.settimeout(LIMIT_S)
        launcher = [sys.executable, "-c", _JOURNAL, path]
        server = Server(repository, "--access-log=true", launcher=launcher)
        with closing(server), journal.accept()[0] as stream:
            stream.settimeout(LIMIT_S)
            heard = bytearray()

            def hear(pattern):
                while not (match := re.search(pattern, bytes(heard))):
                    chunk = stream.recv(1 << 20)
                    assert chunk, heard
                    heard.extend(chunk)
                return match

            server.port = int(hear(rb"HTTP +\S+:(\d+)\n")[1])
            send(server, "m", f"say {FORGED_LOG_LINES}", id=FORGED_LOG_LINES)
            send(server, "m", f"raise {FORGED_LOG_LINES}")
            hear(rb"\n<3>    ValueError: x\n")
            for _ in range(3):  # Far more than the socket holds, and nobody reads.
                assert send(server, "m", "chatter").status == 200
            heard.extend(stream.recv(1 << 24))
            send(server, "m", "say again")
            hear(rb"<4>W[^\n]* m_0/1] \d+ log record\(s\) were lost")
    for line in heard.decode().splitlines()[:-1]:
        assert re.match(r"<[346]>(    |[EWI]\d{4} [\d:.]+ (?!1 )\d+ )", line)
    assert b"\x1b" not in heard


def test_a_log_file_gets_a_models_output_and_a_flood_is_cut_short(repository, tmp_path):
    log = tmp_path / "shoal.log"
    with Server(repository, f"--log-file={log}", "--log-info=false") as server:
        send(server, "m", "say hello", id="r1")
        assert send(server, "m", "flood").status == 200
        wait_for(lambda: "] the end\n" in log.read_text(), "the end of the flood")
        assert "hello" not in server.log
    text = log.read_text()
    assert "model=m version=1 instance=m_0 request_id=r1 stream=stdout] print hello\n" in text
    assert "] child hello\n" in text
    assert "lines left out" in text
    assert text.count("\n") < 60_000
    assert "] access" not in text


def test_the_access_log_has_one_record_for_each_request_however_it_ends(repository):
    flags = ["--access-log=true", "--http-max-input-size=10000"]
    with JsonServer(repository, *flags) as server:
        reply = send(server, "m/versions/1", id="r1")
        record = server.record(request_id="r1", model="m", version="1", status=200, client=HOST)
        assert record["response_bytes"] == len(reply.body)
        assert record["request_bytes"] > 0
        reply = server.post("/v2/models/m/generate_stream?key=hush", {"action": ""})
        server.record(path="/v2/models/m/generate_stream", response_bytes=len(reply.body))
        status = server.post("/v2/models/m/infer", b" " * 20_000).status
        assert status >= 400
        server.record(message="access", status=status, model="m", method="POST")
        action = {"name": "action", "datatype": "BYTES", "shape": [1, 1], "data": ["wait gate"]}
        body = json.dumps({"id": "gone", "inputs": [action]}).encode()
        head = b"POST /v2/models/m/infer HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n"
        with socket.create_connection((HOST, server.port)) as client:
            client.sendall(head % len(body) + body)
            wait_for(lambda: ["wait gate"] in repository.batches("m"), "the batch")
        server.record(request_id="gone", status=499)
        repository.open_gate("gate")
        assert len(server.records(request_id="r1")) == 1
        assert "hush" not in server.log


def test_a_change_of_format_reaches_every_frontend_and_gunicorn(repository):
    with Server(repository, "--frontends=2", "--access-log=true") as server:
        wait_for(lambda: len(server.frontends()) == 2, "both frontends")
        assert server.post("/v2/logging", {"log_format": "json"}).status == 200
        start = len(server.log)
        for _ in range(20):
            assert server.get("/v2/logging").json["log_format"] == "json"
        server.frontends()[0].send_signal(signal.SIGKILL)
        server.wait_for_log(r'"level":"error".*"process":"frontend".*SIGKILL')
        assert all(json.loads(line) for line in server.log[start:].split("\n")[:-1])


def test_a_failure_to_start_is_json_too(tmp_path):
    with closing(JsonServer(tmp_path / "absent")) as server:
        assert server.process.wait(LIMIT_S) == 1
        server.record("is not a folder", level="error")


def test_a_bad_secret_file_is_a_record_and_is_on_standard_error_despite_a_log_file(tmp_path):
    log = tmp_path / "shoal.log"
    flags = f"--log-file={log}", f"--http-restricted-api=trace:key@{tmp_path}/absent"
    with closing(JsonServer(tmp_path, *flags)) as server:
        assert server.process.wait(LIMIT_S) == 1
        record = json.loads(log.read_text())
        assert (record["level"], "cannot be read" in record["message"]) == ("error", True)
        assert server.log == f"shoal: {record['message']}\n"

"""The log of one real server. Slower cases are in tests/system/fleet/test_logs.py."""

import pytest

from tests.support.servers.action_models import Repository, send
from tests.support.servers.logging_models import FORGED_LOG_LINES, LOGGING_ACTIONS, JsonServer

WORKER = {"model": "m", "version": "1", "instance": "m_0"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = Repository(tmp_path_factory.mktemp("logs")).add("m", code=LOGGING_ACTIONS)
    with JsonServer(repository, "--access-log=true") as server:
        yield server
        assert server.records()  # Every line is JSON.


def test_the_start_up_table_is_records(server):
    assert server.record(model="m", status="loaded")["versions"] == ["1"]


def test_all_that_a_model_writes_is_logged(server):
    assert send(server, "m", "say hello", id="r1").status == 200
    levels = {
        "print": "info",
        "eprint": "warning",
        "logging.info": "info",
        "logging.error": "error",
        "Logger": "warning",
    }
    for way, level in levels.items():
        server.record(message=f"{way} hello", level=level, request_id="r1", **WORKER)
    server.record("UserWarning: warn hello", level="warning", request_id="r1", **WORKER)
    server.record(message="native hello", stream="stdout", **WORKER)
    server.record(message="child hello", stream="stderr", **WORKER)


def test_a_progress_bar_is_logged_as_it_ends(server):
    send(server, "m", "bar")
    server.record(message="step 100")
    assert sum("step" in one["message"] for one in server.records()) < 5


def test_a_clients_text_stays_in_its_field(server):
    assert send(server, "m", f"raise {FORGED_LOG_LINES}", id=FORGED_LOG_LINES).status == 500
    server.record(f"ValueError: {FORGED_LOG_LINES}", request_id=FORGED_LOG_LINES, **WORKER)
    server.record(message="access", status=500, request_id=FORGED_LOG_LINES)


@pytest.mark.parametrize("headers", [{}, {"Accept-Encoding": "gzip"}], ids=["fast", "Falcon"])
def test_the_access_log_has_each_request_once(server, headers):
    name = f"access{len(headers)}"
    order = b'{"name":"action","datatype":"BYTES","shape":[1,1],"data":[""]}'
    body = b'{"id":"%s","inputs":[%s]}' % (name.encode(), order)
    reply = server.post("/v2/models/m/infer", body, headers)
    record = server.record(message="access", request_id=name, model="m", client="127.0.0.1")
    assert (record["method"], record["path"]) == ("POST", "/v2/models/m/infer")
    assert (record["request_bytes"], record["response_bytes"]) == (len(body), len(reply.body))
    assert (record["status"], record["duration_ms"] > 0) == (200, True)
    assert server.records(request_id=name) == [record]


def test_the_access_log_has_no_secrets(server):
    server.request("GET", "/nowhere?key=hush", headers={"Authorization": "hush"})
    server.request("GET", "http://user:hush@127.0.0.1/elsewhere")
    server.record(path="/nowhere", status=404)
    server.record(path="/elsewhere")
    assert "hush" not in server.log


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"log_info": False, "log_file": "/tmp/x"}, 501, "log_file"),
        ({"log_info": False, "log_format": "fancy"}, 400, "ISO8601"),
        ({"log_info": 0}, 400, "log_info"),
        ({"log_verbose_level": True}, 400, "log_verbose_level"),
        ({"log_verbose_level": 2**64}, 400, "log_verbose_level"),
        ([1], 400, "object"),
    ],
)
def test_a_bad_change_changes_nothing(server, body, status, cause):
    before = server.get("/v2/logging").json
    reply = server.post("/v2/logging", body)
    assert (reply.status, cause in reply.error) == (status, True)
    assert server.post("/v2/logging", {"log_file": None, "log_info": None}).json == before


def test_a_change_reaches_a_worker_and_outlives_it_as_do_its_last_words(server):
    send(server, "m", "verbose unheard")
    assert server.post("/v2/logging", {"log_verbose_level": 1}).json["log_verbose_level"] == 1
    send(server, "m", "verbose first")
    first = server.record(message="first", level="verbose")
    assert send(server, "m", "last", id="fatal").status == 500
    server.record("SIGSEGV", process="scheduler", request_id="fatal", **WORKER)
    server.record("in segfault", **WORKER)
    server.record(message="unfinished", pid=first["pid"])
    server.record(message="dying", pid=first["pid"])
    send(server, "m", "verbose second")
    assert server.record(message="second")["pid"] != first["pid"]
    assert not server.records(message="unheard")

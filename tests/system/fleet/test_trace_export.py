"""Tracing with several frontends, with a receiver that fails, and at the server's stop."""

import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support.clients.otlp import Receiver, infer, new_trace, tree, write_models
from tests.support.server import HOST, LIMIT_S, Server, wait_for

pytestmark = pytest.mark.fleet
SETTING = "/v2/trace/setting"


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def models(tmp_path):
    return write_models(tmp_path, "leaf")


def stop(server):
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(LIMIT_S) == 0


def load(server, requests):
    with ThreadPoolExecutor(8) as pool:
        statuses = pool.map(lambda _: infer(server, "leaf", "a").status, range(requests))
        assert set(statuses) == {200}


def test_a_count_is_exact_across_frontends_and_outlives_them(receiver, models):
    with Server(models, "--frontends=2", *receiver.flags("rate=0")) as server:
        assert server.post(SETTING, {"trace_rate": "1", "trace_count": "9"}).status == 200
        first = wait_for(lambda: len(found := server.frontends()) == 2 and found)
        for frontend in first:
            frontend.terminate()
        wait_for(lambda: len(now := set(server.frontends())) == 2 and not now & set(first))
        wait_for(server.ready)
        load(server, 100)
        assert server.get(SETTING).json["trace_count"] == "0"
        stop(server)
    assert (len(receiver.roots()), len(receiver.spans)) == (9, 9 * 4)


def test_spans_that_are_queued_at_the_stop_are_sent(receiver, models):
    trace, headers = new_trace()
    with Server(models, *receiver.flags("opentelemetry,bsp_schedule_delay=999999")) as server:
        infer(server, "leaf", "a", headers=headers)
        assert receiver.spans == []
        stop(server)
    assert tree(receiver.trace(trace)) == "InferRequest(leaf(compute queue))"


def test_a_receiver_that_hangs_holds_up_neither_requests_nor_the_stop(receiver, models):
    receiver.answering.clear()
    with Server(models, *receiver.flags("opentelemetry,bsp_max_queue_size=8")) as server:
        infer(server, "leaf", "a")
        wait_for(lambda: receiver.spans)
        load(server, 50)
        stop(server)
        assert "gave up sending the last spans" in server.log
        assert 1 <= server.log.count("Queue full") <= 4


def test_a_receiver_that_is_down_fails_no_request(receiver, models):
    with socket.socket() as unheard:
        unheard.bind((HOST, 0))
        url = f"opentelemetry,url={HOST}:{unheard.getsockname()[1]}/v1/traces?token=hush"
        with Server(models, *receiver.flags(url)) as server:
            load(server, 50)
            server.wait_for_log("refused")
            load(server, 50)
            stop(server)
            assert "hush" not in server.log


def test_the_address_and_the_service_can_come_from_variables(receiver, models):
    flags = [flag for flag in receiver.flags() if ",url=" not in flag]
    env = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": receiver.url, "OTEL_SERVICE_NAME": "search"}
    with Server(models, *flags, env=env) as server:
        infer(server, "leaf", "a")
        assert wait_for(receiver.roots)[0].resource["service.name"] == "search"


def test_without_the_extra_the_start_fails_and_says_what_to_install(receiver, models):
    code = "import sys; sys.modules['opentelemetry'] = None; del sys.argv[1:5]; import runpy; "
    launcher = [sys.executable, "-P", "-c", code + "runpy.run_module('shoal', run_name='__main__')"]
    with closing(Server(models, *receiver.flags(), launcher=launcher)) as server:
        assert server.process.wait(LIMIT_S) != 0
        assert "pip install '/path/to/shoal[opentelemetry]'" in server.log

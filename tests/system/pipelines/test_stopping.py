"""Pipelines that are under way when the server is told to stop."""

import os
import signal
import socket
from contextlib import ExitStack

import pytest

from tests.support.server import HOST, LIMIT_S, Server, in_thread, wait_for
from tests.system.pipelines.models.scripted import (
    FINAL,
    call,
    in_background,
    note,
    send_y,
    wait_at,
    y_of,
)
from tests.system.pipelines.scripted_models import (
    DECOUPLED,
    EventStream,
    add_chain,
    add_model,
    infer_with,
    notes_in,
    wait_for_note,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def root(tmp_path):
    with notes_in(tmp_path):
        add_model(tmp_path / "models", "talker", DECOUPLED)
        yield tmp_path / "models"


def refuses_connections(server):
    with socket.socket() as sock:
        return sock.connect_ex((HOST, server.port)) != 0


def pause(request):
    send_y(request, 1)
    in_background(lambda: (wait_at("go"), send_y(request, 2, FINAL)))


@pytest.mark.parametrize("separately", [False, True], ids=["serve", "scheduler and frontend"])
def test_streams_and_nested_calls_finish_after_sigterm(root, separately):
    def call_late(request):
        note("began")
        wait_at("go")
        return y_of(call(request, "twice").exec())

    def stream_a_late_call(request):
        def talk():
            wait_at("caller answered")
            send_y(request, y_of(call(request, "twice").exec()), FINAL)

        send_y(request, 1)
        in_background(talk)

    add_model(root, "caller")
    add_model(root, "callee")
    add_chain(root, "twice", "callee", "callee")
    with ExitStack() as stack:
        front = back = stack.enter_context(
            Server(root, command="scheduler" if separately else "serve")
        )
        if separately:
            front = stack.enter_context(Server(None, command="frontend", folder=back.runtime_dir))
        stream = stack.enter_context(EventStream(front, "talker", 20, talker=stream_a_late_call))
        nested = in_thread(infer_with, front, "caller", 10, caller=call_late)
        assert next(stream) == 1 and wait_for_note("began")
        back.process.terminate()
        if separately:
            wait_for(lambda: infer_with(front, "callee").status == 503, "refusals")
        else:
            wait_for(lambda: refuses_connections(front), "the port to close")
        note("go")
        assert nested.result().outputs == {"y": [12]}
        note("caller answered")
        assert list(stream) == [22]
        assert back.process.wait(LIMIT_S) == 0


def test_a_stream_that_outlasts_the_exit_timeout_ends_with_an_error(root):
    with (
        Server(root, "--exit-timeout-secs=1") as server,
        EventStream(server, "talker", talker=pause) as stream,
    ):
        assert next(stream) == 1
        server.process.terminate()
        assert list(stream) == ["the server is stopping"]


def test_ctrl_c_lets_a_frontend_finish_its_requests(root):
    with (
        Server(root, command="scheduler") as back,
        Server(None, command="frontend", folder=back.runtime_dir) as front,
        EventStream(front, "talker", talker=pause) as stream,
    ):
        assert next(stream) == 1
        os.killpg(front.pid, signal.SIGINT)
        wait_for(lambda: refuses_connections(front), "the port to close")
        note("go")
        assert list(stream) == [2]
        assert front.process.wait(LIMIT_S) == 0


def test_a_second_ctrl_c_stops_a_frontend_at_once(root):
    with (
        Server(root, command="scheduler") as back,
        Server(
            None, "--exit-timeout-secs=600", command="frontend", folder=back.runtime_dir
        ) as front,
        EventStream(front, "talker", talker=pause) as stream,
    ):
        assert next(stream) == 1
        os.killpg(front.pid, signal.SIGINT)
        wait_for(lambda: refuses_connections(front), "the port to close")
        os.killpg(front.pid, signal.SIGINT)
        assert front.process.wait(LIMIT_S) == 0

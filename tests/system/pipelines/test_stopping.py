"""Pipelines that are under way when the server is told to stop."""

import os
import signal
import socket
from contextlib import ExitStack

import pytest

from tests.support.server import HOST, LIMIT_S, Server, wait_for
from tests.support.servers.probes import later
from tests.system.pipelines.models.actor import FINAL, call, in_background, note, say, wait_at, y_of
from tests.system.pipelines.stage import (
    DECOUPLED,
    Events,
    add_actor,
    add_chain,
    heard,
    own_desk,
    play,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def root(tmp_path):
    add_actor(tmp_path / "models", "talker", DECOUPLED)
    with own_desk(tmp_path):
        yield tmp_path / "models"


def refuses_connections(server):
    with socket.socket() as sock:
        return sock.connect_ex((HOST, server.port)) != 0


def pause(request):
    say(request, 1)
    in_background(lambda: (wait_at("go"), say(request, 2, FINAL)))


@pytest.mark.parametrize("halves", [False, True], ids=["serve", "scheduler and frontend"])
def test_streams_and_nested_calls_finish_after_sigterm(root, halves):
    def call_late(request):
        note("began")
        wait_at("go")
        return y_of(call(request, "twice").exec())

    def stream_a_late_call(request):
        def talk():
            wait_at("caller answered")
            say(request, y_of(call(request, "twice").exec()), FINAL)

        say(request, 1)
        in_background(talk)

    add_actor(root, "caller")
    add_actor(root, "callee")
    add_chain(root, "twice", "callee", "callee")
    with ExitStack() as stack:
        front = back = stack.enter_context(Server(root, command="scheduler" if halves else "serve"))
        if halves:
            front = stack.enter_context(Server(None, command="frontend", folder=back.runtime_dir))
        stream = stack.enter_context(Events(front, "talker", 20, talker=stream_a_late_call))
        nested = later(play, front, "caller", 10, caller=call_late)
        assert next(stream) == 1 and heard("began")
        back.process.terminate()
        if halves:
            wait_for(lambda: play(front, "callee").status == 503, "refusals")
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
        Events(server, "talker", talker=pause) as stream,
    ):
        assert next(stream) == 1
        server.process.terminate()
        assert list(stream) == ["the server is stopping"]


@pytest.mark.parametrize("worker", ["shoal", "asgi"])
def test_ctrl_c_lets_a_frontend_finish_its_requests(root, worker):
    with (
        Server(root, command="scheduler") as back,
        Server(
            None, f"--http-worker={worker}", command="frontend", folder=back.runtime_dir
        ) as front,
        Events(front, "talker", talker=pause) as stream,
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
        Events(front, "talker", talker=pause) as stream,
    ):
        assert next(stream) == 1
        os.killpg(front.pid, signal.SIGINT)
        wait_for(lambda: refuses_connections(front), "the port to close")
        os.killpg(front.pid, signal.SIGINT)
        assert front.process.wait(LIMIT_S) == 0

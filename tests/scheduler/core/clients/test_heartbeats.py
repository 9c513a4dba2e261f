"""Heartbeats, and what the core makes of a shortage or a stall that the shell reports."""

from shoal.ipc.messages.catalog import Heartbeat
from shoal.ipc.messages.frame import Frame
from shoal.scheduler.core import events
from shoal.scheduler.core.clients.frontend import MAX_MISSED_HEARTBEATS
from shoal.scheduler.core.clock_lag import ClockLag
from shoal.scheduler.core.limits import ControlPolicy
from shoal.scheduler.shell.health.periodic_check import shared_memory_error
from tests.support.core.rig import FRONTEND, Rig
from tests.support.core.sources import source

AGENT = ControlPolicy(agent=True)


def test_the_agent_follows_the_frontends_that_answer_heartbeats():
    rig, other = Rig(source(), policy=AGENT), FRONTEND - 7
    rig.core.handle(events.FrontendJoined(other), 0)

    def reply_after_heartbeats(*answering):
        for _ in range(MAX_MISSED_HEARTBEATS + 1):
            rig.core.handle(events.CheckedUp(), 0)
            for peer in answering:
                rig.core.handle(events.Received(peer, Frame([Heartbeat()], [])), 0)
        return rig.core.agent.reply()

    assert reply_after_heartbeats(other) == "up ready 50%\n"
    assert reply_after_heartbeats() == "down drain 1%\n"
    assert reply_after_heartbeats(FRONTEND, other) == "up ready 100%\n"


def test_the_server_drains_while_shared_memory_cannot_be_had():
    core = Rig(source(), policy=AGENT).core
    for error, state in [("full", "drain"), ("read-only", "drain"), (None, "ready")]:
        core.handle(events.CheckedUp(error), 0)
        assert core.agent.reply() == f"up {state} 100%\n"


def test_the_server_drains_while_a_frontend_can_make_no_segment():
    core = Rig(source(), policy=AGENT).core
    for error, state in [("cannot allocate", "drain"), (None, "ready")]:
        core.handle(events.Received(FRONTEND, Frame([Heartbeat(error)], [])), 0)
        core.handle(events.CheckedUp(), 0)
        assert core.agent.reply() == f"up {state} 100%\n"


def test_a_folder_in_which_no_file_can_be_made_is_an_error(tmp_path):
    assert shared_memory_error(1, str(tmp_path)) is None
    assert "No such file" in shared_memory_error(1, str(tmp_path / "gone"))


def test_a_time_is_late_by_the_stalls_before_it():
    lag = ClockLag()
    lag.add(10, 100)
    lag.add(20, 1000)
    assert [lag.monotonic_ns(core_ns) for core_ns in (5, 10, 15, 25)] == [5, 110, 115, 1125]

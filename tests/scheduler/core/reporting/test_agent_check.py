"""What the agent check is told."""

import re

import pytest

from shoal.ipc.messages.commands import SetDraining
from shoal.scheduler.core import events
from shoal.scheduler.core.limits import ControlPolicy
from shoal.scheduler.core.timers import NEVER
from tests.support.core.gpu_rig import GpuRig, on_gpus
from tests.support.core.rig import FRONTEND, Rig
from tests.support.core.sources import MS, SECOND, source

AGENT = ControlPolicy(agent=True)


def state(rig):
    return re.fullmatch(r"up (ready|drain) \d+%\n", rig.core.agent.reply())[1]


def weight(rig):
    return rig.core.agent.weight()


def serve(rig, batch_ns, clients=1, duration_ns=15 * SECOND):
    """Keep `clients` requests in the server, and return the weight after each batch."""
    weights = []
    rig.send(clients)
    for _ in range(duration_ns // batch_ns):
        rig.wait(batch_ns)
        rig.finish()
        rig.send()
        weights.append(weight(rig))
    return weights


def test_an_idle_server_has_its_full_weight():
    assert Rig(source(), policy=AGENT).core.agent.reply() == "up ready 100%\n"
    assert Rig(policy=AGENT).core.agent.reply() == "up ready 100%\n"


def test_without_the_agent_nothing_wakes_an_idle_scheduler():
    rig = Rig(source())
    rig.wait(3600 * SECOND)
    assert (rig.core.agent, rig.core.next_deadline_ns()) == (None, NEVER)


def test_the_server_drains_until_the_models_have_loaded():
    rig = Rig(source(), policy=AGENT, holding=["loads"])
    assert state(rig) == "drain"
    rig.load()
    assert rig.core.agent.reply() == "up ready 100%\n"


def test_the_server_drains_on_request_and_comes_back():
    rig = Rig(source(), policy=AGENT)
    rig.ask(SetDraining(True))
    assert state(rig) == "drain"
    rig.ask(SetDraining(False))
    assert state(rig) == "ready"


def test_the_server_drains_from_the_first_moment_of_a_stop():
    rig = Rig(source(), policy=AGENT, drain_ns=5 * SECOND)
    rig.handle(events.StopSignalled())
    assert state(rig) == "drain"


def test_the_server_drains_while_no_frontend_is_connected():
    rig = Rig(source(), policy=AGENT)
    rig.handle(events.Exited(FRONTEND))
    assert state(rig) == "drain"
    rig.handle(events.FrontendJoined(FRONTEND))
    assert state(rig) == "ready"


@pytest.mark.parametrize(("strict", "reply"), [(True, "up drain 50%\n"), (False, "up ready 50%\n")])
def test_an_unavailable_model_drains_the_server_only_under_strict_readiness(strict, reply):
    policy = ControlPolicy(agent=True, strict_readiness=strict)
    rig = GpuRig(on_gpus("m", gpus=[0]), on_gpus("n", gpus=[1]), policy=policy)
    rig.fault("GPU-0", "xid79")
    assert rig.core.agent.reply() == reply


def test_the_weight_is_the_share_of_instances_that_work():
    rig = Rig(source(instances=3), source("n"), policy=AGENT)
    rig.holding.add("loads")
    weights = []
    for peer in list(rig.workers):
        rig.exit(peer)
        weights.append(weight(rig))
    assert weights == [75, 50, 25, 1]
    assert state(rig) == "ready"
    for _ in range(4):
        rig.load()
    assert weight(rig) == 100


def test_a_model_that_sleeps_or_wakes_is_healthy():
    rig = Rig(source(idle_unload_ns=SECOND), policy=AGENT)
    rig.wait(2 * SECOND)
    assert (rig.workers, weight(rig)) == ({}, 100)
    rig.holding.add("loads")
    rig.send()
    assert (list(rig.states.values()), weight(rig)) == (["loading"], 100)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"instances": 4}, 100),
        ({"versions": {1: "second"}}, 100),
        ({"versions": {1: "second"}, "stop_first": True}, 50),
    ],
)
def test_a_reload_lowers_the_weight_only_if_it_stops_workers_first(change, expected):
    rig = Rig(source(), source("n"), policy=AGENT)
    rig.holding.add("loads")
    rig.reload(source(**change))
    assert rig.core.agent.reply() == f"up ready {expected}%\n"


@pytest.mark.parametrize(
    ("batch_ms", "clients", "expected"), [(50, 1, 71), (150, 1, 50), (50, 3, 50), (1200, 1, 20)]
)
def test_the_weight_falls_with_the_time_that_requests_wait_and_take(batch_ms, clients, expected):
    weights = serve(Rig(source(), policy=AGENT), batch_ms * MS, clients, 40 * SECOND)
    assert weights == sorted(weights, reverse=True)  # It never swings back.
    assert weights[-1] == expected


def test_one_slow_moment_moves_the_weight_only_a_little():
    rig = Rig(source(), policy=AGENT)
    assert 80 <= serve(rig, 500 * MS, duration_ns=500 * MS)[-1] <= 100
    rig.wait(500 * MS)
    assert 80 <= weight(rig) < 100


def test_a_model_that_finishes_nothing_loses_weight_and_regains_it_once_idle():
    rig = Rig(source(), policy=AGENT)
    rig.send(3)
    rig.wait(20 * SECOND)
    assert 1 <= weight(rig) < 10
    rig.finish_all()
    rig.wait(15 * SECOND)
    assert weight(rig) == 100


def test_quick_refusals_do_not_make_a_full_server_look_fast():
    rig = Rig(source(), policy=AGENT, queue_requests=1)
    for _ in range(100):
        rig.send(10)
        rig.wait(150 * MS)
        rig.finish()
    assert "UNAVAILABLE" in rig.results.values()
    assert weight(rig) < 50


def test_two_servers_that_share_clients_by_weight_settle():
    rigs = [Rig(source(), policy=AGENT) for _ in range(2)]
    history = []
    for _ in range(60):  # As `leastconn` does: connections in proportion to the weights.
        weights = [weight(rig) for rig in rigs]
        history.append(weights)
        for rig, own, batch_ms in zip(rigs, weights, (25, 100), strict=True):
            inside = round(12 * own / sum(weights))
            for _ in range(500 // batch_ms):
                for _ in range(inside - rig.statistics()[0].pending - 1):
                    rig.send()
                if not any(worker.batch for worker in rig.workers.values()):
                    rig.send()
                rig.wait(batch_ms * MS)
                rig.finish()
    fast, slow = zip(*history[-20:], strict=True)
    assert max(slow) < min(fast)
    assert max(fast) - min(fast) <= 2 and max(slow) - min(slow) <= 2

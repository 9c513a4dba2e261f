"""A model's own `is_ready`."""

import pytest

from tests.support.server import wait_for
from tests.support.servers.probes import later
from tests.system.pipelines.models.actor import add, note, pb_utils, wait_at
from tests.system.pipelines.stage import add_actor, heard, play, shared_stage

HOOK = """
    class TritonPythonModel(TritonPythonModel):
        {} is_ready(self):
            return eval(json.loads((desk() / "verdict").read_text()))
"""
either = pytest.mark.parametrize("model", ["plain", "awaited"])


def populate(root):
    add_actor(root, "plain", code=HOOK.format("def"))
    add_actor(root, "awaited", code=HOOK.format("async def"))


running, server = shared_stage(populate)


def objection(server, model, verdict):
    note("verdict", verdict)
    reply = server.get(f"/v2/models/{model}/ready")
    assert reply.status == 400
    return reply.error.removeprefix(f"model {model!r} is not ready: ")


@either
@pytest.mark.parametrize(
    ("verdict", "reason"),
    [
        ("False", "its is_ready returned False"),
        ("1", "its is_ready returned int, and not a bool"),
        ("1 / 0", "ZeroDivisionError: division by zero"),
        ("__import__('sys').exit(3)", "its is_ready raised SystemExit(3)"),
    ],
)
def test_anything_but_true_makes_only_that_model_unready(server, model, verdict, reason):
    assert objection(server, model, verdict) == reason
    assert server.ready()
    assert play(server, model).outputs == {"y": [1]}
    note("verdict", "True")
    assert server.ready(model)


@either
def test_it_is_answered_during_a_long_execute(server, model):
    def held(request):
        note("began")
        wait_at("go")
        return add(request)

    busy = later(play, server, model, **{model: held})
    heard("began")
    note("verdict", "True")
    assert server.ready(model)
    note("go")
    assert busy.result().status == 200


def test_a_model_may_ask_it_of_itself(server):
    def ask(request):
        return [[pb_utils.is_model_ready("plain")]]

    for verdict in (True, False):
        note("verdict", str(verdict))
        assert play(server, "plain", plain=ask).outputs == {"y": [verdict]}


def test_one_that_hangs_times_out_and_holds_up_no_request(server):
    asking = later(objection, server, "plain", "note('began') or wait_at('go') or True")
    heard("began")
    assert play(server, "plain").outputs == {"y": [1]}
    assert asking.result() == "its is_ready took longer than 5 s"
    note("go")
    wait_for(lambda: server.ready("plain"), "readiness")

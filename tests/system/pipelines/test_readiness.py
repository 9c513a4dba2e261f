"""A Python model's own `is_ready` method."""

import pytest

from tests.support.server import in_thread, wait_for
from tests.system.pipelines.models.scripted import add, note, pb_utils, wait_at
from tests.system.pipelines.scripted_models import (
    add_model,
    infer_with,
    server_fixtures,
    wait_for_note,
)

HOOK = """
    class TritonPythonModel(TritonPythonModel):
        {} is_ready(self):
            return eval(json.loads((notes_dir() / "expression").read_text()))
"""
sync_and_async = pytest.mark.parametrize("model", ["plain", "awaited"])


def populate(root):
    add_model(root, "plain", code=HOOK.format("def"))
    add_model(root, "awaited", code=HOOK.format("async def"))


running, server = server_fixtures(populate)


def unready_reason(server, model, expression):
    """Make `is_ready` return this expression, and return why the model is then not ready."""
    note("expression", expression)
    reply = server.get(f"/v2/models/{model}/ready")
    assert reply.status == 400
    return reply.error.removeprefix(f"model {model!r} is not ready: ")


@sync_and_async
@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("False", "its is_ready returned False"),
        ("1", "its is_ready returned int, and not a bool"),
        ("1 / 0", "ZeroDivisionError: division by zero"),
        ("__import__('sys').exit(3)", "its is_ready raised SystemExit(3)"),
    ],
)
def test_anything_but_true_makes_only_that_model_unready(server, model, expression, reason):
    assert unready_reason(server, model, expression) == reason
    assert server.ready()
    assert infer_with(server, model).outputs == {"y": [1]}
    note("expression", "True")
    assert server.ready(model)


@sync_and_async
def test_is_ready_is_answered_during_a_long_execute(server, model):
    def held(request):
        note("began")
        wait_at("go")
        return add(request)

    busy = in_thread(infer_with, server, model, **{model: held})
    wait_for_note("began")
    note("expression", "True")
    assert server.ready(model)
    note("go")
    assert busy.result().status == 200


def test_a_model_may_ask_whether_it_is_ready_itself(server):
    def ask(request):
        return [[pb_utils.is_model_ready("plain")]]

    for expression in (True, False):
        note("expression", str(expression))
        assert infer_with(server, "plain", plain=ask).outputs == {"y": [expression]}


def test_an_is_ready_that_hangs_times_out_and_holds_up_no_request(server):
    asking = in_thread(unready_reason, server, "plain", "note('began') or wait_at('go') or True")
    wait_for_note("began")
    assert infer_with(server, "plain").outputs == {"y": [1]}
    assert asking.result() == "its is_ready took longer than 5 s"
    note("go")
    wait_for(lambda: server.ready("plain"), "readiness")

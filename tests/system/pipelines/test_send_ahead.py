"""`shoal.send_ahead`, which gives a real worker its next batch while it runs the present one."""

from concurrent.futures import ThreadPoolExecutor

from tests.system.pipelines.models.scripted import note, noted, notes_dir, wait_at, x_of
from tests.system.pipelines.scripted_models import (
    add_model,
    infer_with,
    server_fixtures,
    wait_for_note,
)

AHEAD = 'parameters { key: "shoal.send_ahead" value { string_value: "true" } }\n'


def populate(root):
    add_model(root, "eager", AHEAD)
    timeout = "default_queue_policy { default_timeout_microseconds: 300000 }"
    add_model(root, "impatient", f"{AHEAD} dynamic_batching {{ {timeout} }}")


running, server = server_fixtures(populate)


def hold(request):
    note("held")
    wait_at("gate")
    return x_of(request)


def test_under_load_each_request_runs_once_and_gets_its_own_answer(server):
    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(lambda x: infer_with(server, "eager", x), range(300)))
    assert [reply.outputs["y"] for reply in replies] == [[x + 1] for x in range(300)]
    assert server.statistics("eager")["execution_count"] == 300


def test_a_request_that_times_out_while_the_worker_holds_it_never_runs(server):
    def tell(request):
        note("ran")
        return x_of(request)

    for _ in range(2):  # The worker only looks for such a batch once it has seen one.
        with ThreadPoolExecutor(1) as threads:
            first = threads.submit(infer_with, server, "impatient", impatient=hold)
            wait_for_note("held")
            assert infer_with(server, "impatient", impatient=tell).status == 503
            note("gate")
            assert first.result().status == infer_with(server, "impatient").status == 200
        assert not noted("ran")
        for name in ("held", "gate"):
            (notes_dir() / name).unlink()

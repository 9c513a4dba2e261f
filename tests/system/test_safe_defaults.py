"""With default settings, nothing runs twice or out of order, and no model starves the others."""

import queue
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as grpc

from tests.support.model_files.small_models import CRASH, add_chain, add_model, send, signature
from tests.support.server import LIMIT_S, Server, tensor, wait_for

pytestmark = pytest.mark.slow

SEQUENCES = "sequence_batching { max_sequence_idle_microseconds: 60000000 oldest {} }"
FULL_BATCHES = "dynamic_batching { max_queue_delay_microseconds: 20000000 }"
WAITING = """
    async def execute(self, requests):
        await __import__("asyncio").sleep(99 * requests[0].inputs()[0].as_numpy().item())
        return [self.answer(request) for request in requests]
"""
STUCK = ("stuck_a", "stuck_b", "stuck_c")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    add_model(root, "echo")
    adding = "assert x.item() >= 0; x = self.total = self.total + x"
    add_model(root, "adder", adding, signature(8) + FULL_BATCHES)
    uneven = "assert x.item() >= 0; time.sleep(0.3 * (x.item() == 2))"
    add_model(root, "uneven", uneven, signature() + "instance_group { count: 2 }")
    digits = "x = self.total = (0 if request.flags() & 1 else self.total * 10) + x"
    add_model(root, "digits", digits, signature(2) + SEQUENCES)
    add_chain(root, "uneven_digits", "uneven", "digits")
    labelled = signature(y="3", y_fields='label_filename: "labels.txt"')
    add_model(root, "scores", "x = np.int32([[1, 7, 2]])", labelled, {"labels.txt": "ant\nbee\n"})
    add_chain(root, "inner", "scores", config=signature(y="3"))
    add_chain(root, "outer", "inner", config=signature(y="3"))
    with Server(root, grpc=True) as running:
        yield running


def send_sequence(server, model, *rows):
    """Send a sequence on one stream without waiting. Return each answer, or its error."""
    answers = queue.Queue()

    def hear(result, error):
        answers.put(str(error) if error else result.as_numpy("y").item())

    with grpc.InferenceServerClient(server.grpc_url) as client:
        client.start_stream(hear)
        for index, row in enumerate(rows):
            array = np.int32(row).reshape(-1, 1)
            x = grpc.InferInput("x", list(array.shape), "INT32").set_data_from_numpy(array)
            client.async_stream_infer(model, [x], sequence_id=5, sequence_start=not index)
        return [answers.get(timeout=LIMIT_S) for _ in rows]


def test_no_request_of_a_failed_batch_runs_twice_and_clients_retries_find_the_culprit(server):
    values = [1] * 7 + [-1]
    with ThreadPoolExecutor(8) as pool:
        statuses = list(pool.map(lambda value: send(server, "adder", value).status, values))
        assert statuses == [500] * 8
        assert send(server, "adder", 0).outputs["y"][0] <= 7
        statuses = list(pool.map(lambda value: send(server, "adder", value).status, values))
    assert statuses == [200] * 7 + [500]


def test_a_sequence_keeps_its_order_through_an_ensemble(server):
    assert send_sequence(server, "uneven_digits", 1, 2, 3, 4) == [1, 12, 123, 1234]


@pytest.mark.parametrize(
    ("model", "bad"), [("uneven_digits", -1), ("uneven_digits", [3, 3]), ("digits", [3, 3])]
)
def test_after_a_step_that_is_refused_or_lost_no_later_one_runs(server, model, bad):
    answers = send_sequence(server, model, 1, 2, bad, 4)
    assert [one for one in answers if isinstance(one, int)] == [1, 12]
    assert any("a request of it did not run" in str(one) for one in answers)


def test_a_crash_that_is_sent_again_and_again_leaves_the_server_ready(server):
    for _ in range(10):
        assert send(server, "echo", CRASH).status == 500
        assert server.ready() and server.ready("echo")
    assert send(server, "echo", 1).outputs == {"y": [1]}


@pytest.mark.parametrize("model", ["inner", "outer"])
def test_an_ensemble_has_the_labels_of_its_step(server, model):
    outputs = [{"name": "y", "parameters": {"classification": 1}}]
    assert send(server, model, 0, outputs=outputs).outputs == {"y": ["7:1:bee"]}


def test_an_ensembles_response_has_the_parameters_of_a_sequence(server):
    expected = {"sequence_id": 0, "sequence_start": False, "sequence_end": False}
    assert send(server, "outer", 0).json["parameters"] == expected


def test_stuck_models_leave_shared_memory_for_a_sound_one(tmp_path):
    config = signature(0, x="-1")
    add_model(tmp_path, "sound", "x = x[:1]", config)
    for name in STUCK:
        add_model(tmp_path, name, "time.sleep(999)", config)
    large = tensor("x", "INT32", [150_000], [1] * 150_000)
    with ThreadPoolExecutor(60) as pool, Server(tmp_path, "--shm-budget=48MiB") as server:
        calls = [pool.submit(server.infer, name, large) for name in STUCK * 20]
        # 12 MiB may wait, which is 20 of them, and three are running.
        wait_for(lambda: sum(call.done() for call in calls) >= 60 - 23, "the excess to be refused")
        assert {call.result().status for call in calls if call.done()} == {503}
        assert server.infer("sound", large).outputs == {"y": [1]}


def test_a_batch_that_takes_far_too_long_is_logged_with_its_stack_and_finishes(tmp_path):
    gate = tmp_path / "gate"
    waiting = f"while x.item() and not os.path.exists({str(gate)!r}): time.sleep(0.05)"
    add_model(tmp_path / "models", "m", waiting)
    with ThreadPoolExecutor() as pool, Server(tmp_path / "models") as server:
        assert send(server, "m", 0).status == 200
        slow = pool.submit(send, server, "m", 1)
        server.wait_for_log("a batch has run for 5 s, and they usually take")
        server.wait_for_log(r'model\.py", line \d+ in answer')
        gate.touch()
        assert slow.result().outputs == {"y": [1]}


def test_commands_and_signals_are_audited_though_the_log_is_off(tmp_path):
    add_model(tmp_path, "m")
    with Server(tmp_path) as server:
        assert server.post("/v2/logging", {"log_info": False, "log_warning": False}).status == 200
        assert server.command("status").returncode == 0
        assert server.command("drain").returncode == 0
        assert server.command("rollback", "absent").returncode == 1
        server.process.send_signal(signal.SIGHUP)
        server.wait_for_log(r"client=signal\] audit: reload: started")
        assert re.search(r"client=command:\d+\] audit: drain: done", server.log)
        assert re.search(r"model=absent\] audit: roll back: failed", server.log)
        assert server.log.count("client=command") == 4


def test_the_stack_shows_a_task_that_waits_and_native_code_that_holds_the_gil(tmp_path):
    add_model(tmp_path, "native", "x.item() and __import__('ctypes').PyDLL(None).sleep(99)")
    add_model(tmp_path, "waiting")
    with (tmp_path / "waiting/1/model.py").open("a") as source:
        source.write(WAITING)
    with ThreadPoolExecutor() as pool, Server(tmp_path) as server:
        for model in "native", "waiting":
            assert send(server, model, 0).status == 200
            pool.submit(send, server, model, 1)
        server.wait_for_log(r'native/1/model\.py", line \d+ in answer')
        server.wait_for_log(r'waiting/1/model\.py", line \d+ in execute')

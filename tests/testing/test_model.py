"""`shoal.testing`, used as the author of a model would use it."""

import json
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from itertools import count

import numpy as np
import pytest
import triton_python_backend_utils as pb

from shoal.testing import Code, Model, ShoalError
from tests.support.backends import write_model
from tests.support.server import wait_for

CONFIG = """backend: "python"
input { name: "x" data_type: TYPE_INT32 dims: [-1] }
output { name: "y" data_type: TYPE_INT32 dims: [-1] }
"""
BATCHED = CONFIG + "max_batch_size: 2 dynamic_batching {}"
DECOUPLED = CONFIG + "model_transaction_policy { decoupled: true }"
HEADER = """import asyncio, threading, numpy as np, triton_python_backend_utils as pb
FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL
def x(request): return pb.get_input_tensor_by_name(request, "x").as_numpy()
def answer(y, **more): return pb.InferenceResponse([pb.Tensor("y", np.int32(y))], **more)
def other(request):
    return pb.InferenceRequest(
        model_name="other", inputs=request.inputs(), requested_output_names=["y"])
class TritonPythonModel:
    def execute(self, requests): return [answer(x(request) * 2) for request in requests]
"""
CALLER = "def execute(self, requests): return [other(one).exec() for one in requests]"
COUNTING = """
    def execute(self, requests):
        def count(sender, n):
            for y in range(n):
                sender.send(answer([y]))
            sender.send(flags=FINAL)
        for one in requests:
            threading.Thread(target=count, args=(one.get_response_sender(), x(one)[0])).start()
"""


@pytest.fixture
def load(tmp_path):
    """Loads a model whose class ends with `body`."""
    numbers = count()

    def load(body="", config=CONFIG, files=None, **options):
        source = HEADER + textwrap.indent(textwrap.dedent(body).strip(), "    ")
        files = {"1/model.py": source} | (files or {})
        folder = write_model(tmp_path / f"m{next(numbers)}", config, files)
        return models.enter_context(Model(folder, **options))

    with ExitStack() as models:
        yield load


def ys(results):
    return [one.message if isinstance(one, ShoalError) else one["y"].tolist() for one in results]


def test_the_api_can_be_imported_by_its_own_name_before_anything_else():
    code = (
        "import triton_python_backend_utils as a, shoal.workers.backends.python.pb_utils as b; "
        "assert a is b"
    )
    subprocess.run([sys.executable, "-P", "-c", code], check=True)


def test_a_model_is_initialized_run_and_finalized(load):
    model = load("""
        def initialize(self, args): self.events = [args["model_name"]]
        def finalize(self): self.events.append("finalized")
    """)
    y = model.infer({"x": [1, 2]})["y"]
    assert (y.dtype, y.tolist()) == (np.int32, [2, 4])
    for _ in range(2):
        model.close()
    assert model.instance.events == ["m0", "finalized"]
    with pytest.raises(ShoalError, match="has been closed"):
        model.infer({"x": [1]})


def test_a_request_is_checked_as_the_server_checks_it(load):
    model = load()
    with pytest.raises(ShoalError, match="has datatype 'FP64'"):
        model.infer({"x": np.zeros(1)})
    with pytest.raises(ShoalError, match="has no output 'z'"):
        model.infer({"x": [1]}, ["z"])


def test_reshape_and_text_are_as_a_client_sees_them(load):
    tensor = "data_type: TYPE_STRING dims: [1] reshape { shape: [] }"
    model = load(
        """
        def execute(self, requests):
            self.seen = x(requests[0])
            y = np.array([text.decode().upper() for text in self.seen])
            return [pb.InferenceResponse([pb.Tensor("y", y), pb.Tensor("undeclared", y)])]
        """,
        f'max_batch_size: 2 input {{ name: "x" {tensor} }} output {{ name: "y" {tensor} }}',
    )
    outputs = model.infer({"x": [["é"], ["b"]]})
    assert model.instance.seen.tolist() == ["é".encode(), b"b"]
    assert {name: y.tolist() for name, y in outputs.items()} == {"y": [["É".encode()], [b"B"]]}


def test_auto_completion_gives_the_configuration(load):
    model = load(
        """
        def auto_complete_config(config):
            config.add_input({"name": "x", "data_type": "TYPE_INT32", "dims": [1]})
            config.add_output({"name": "y", "data_type": "TYPE_INT32", "dims": [1]})
            return config
        """,
        config="",
    )
    assert model.config["input"][0]["dims"] == [1]
    assert model.infer({"x": [4]})["y"].tolist() == [8]


def test_an_output_that_is_not_as_declared_is_a_warning(load):
    model = load("def execute(self, requests): return [answer([[1]])]")
    with pytest.warns(UserWarning, match=r"INT32 \[1, 1\], but .* INT32 \[-1\]"):
        assert model.infer({"x": [1]})["y"].tolist() == [[1]]


def test_parameters_go_both_ways(load):
    model = load("""
        def execute(self, requests):
            seen = {"given": requests[0].parameters(), "id": requests[0].request_id()}
            return [answer([0], parameters=seen)]
    """)
    seen = model.infer({"x": [1]}, parameters={"k": 1}, request_id="a").parameters
    assert (json.loads(seen["given"]), seen["id"]) == ({"k": 1}, "a")


def test_errors_belong_to_their_requests_and_exceptions_pass_through(load):
    body = """
        def execute(self, requests):
            error = pb.InferenceResponse(error=pb.TritonError("zero", pb.TritonError.INVALID_ARG))
            return [answer([[len(requests)]]) if x(one)[0, 0] else error for one in requests]
    """
    model = load(body, BATCHED)
    assert ys(model.infer_batch([{"x": [[1]]}, {"x": [[0]]}])) == [[[2]], "zero"]
    with pytest.raises(ShoalError, match="zero") as raised:
        model.infer({"x": [[0]]})
    assert raised.value.code == Code.INVALID_ARG
    with pytest.raises(IndexError):
        model.infer({"x": [[]]})


def test_a_decoupled_model_gives_all_of_its_responses(load):
    model = load(COUNTING, DECOUPLED)
    assert ys(model.stream({"x": [3]})) == [[0], [1], [2]]
    assert model.stream({"x": [0]}) == []
    with pytest.raises(ShoalError, match=r"use stream\(\)"):
        model.infer({"x": [1]})


def test_an_async_decoupled_model_runs_and_its_loop_ends_with_it(load):
    body = """
        async def execute(self, requests):
            self.loop = asyncio.get_running_loop()
            requests[0].get_response_sender().send(answer([7]), FINAL)
            await asyncio.Event().wait()
    """
    model = load(body, DECOUPLED)
    assert ys(model.stream({"x": [1]})) == [[7]]
    model.close()
    wait_for(model.instance.loop.is_closed)


def test_a_request_that_is_dropped_or_never_ended_does_not_hang_the_test(load):
    dropping = load("def execute(self, requests): pass")
    with pytest.raises(ShoalError, match="let go of the request"):
        dropping.infer({"x": [1]})
    keeping = load("def execute(self, requests): self.kept = requests", timeout_s=0.01)
    with pytest.raises(ShoalError, match="no last response"):
        keeping.infer({"x": [1]})


def test_models_with_modules_of_the_same_name_take_turns_and_leave_nothing(load, tmp_path):
    body = """
        def execute(self, requests):
            import helper
            from .package import inner
            helper.calls += 1
            return [answer([helper.calls, inner.n, int(pb.get_model_dir()[-3])])]
    """
    before = sys.path.copy(), sys.dont_write_bytecode
    a, b = (
        load(body, files={"helper.py": f"calls = {n}", "1/package/inner.py": f"n = {n}"})
        for n in (10, 20)
    )
    results = [model.infer({"x": [0]}) for model in (a, b, a)]
    assert ys(results) == [[11, 10, 0], [21, 20, 1], [12, 10, 0]]
    a.close()
    b.close()
    assert (sys.path, sys.dont_write_bytecode) == before
    assert not {"1", "1.model", "1.package.inner", "helper"} & sys.modules.keys()
    assert not list(tmp_path.rglob("__pycache__"))


def test_a_failed_load_says_why_and_leaves_room_for_the_next(load):
    with pytest.raises(ShoalError, match=r"1/model\.py, line 10: ZeroDivisionError"):
        load("def initialize(self, args): 1 / 0")
    with pytest.raises(ShoalError, match=r"config\.pbtxt:1"):
        load(config="inptu {}")
    assert load().infer({"x": [1]})["y"].tolist() == [2]


def test_version_0_is_not_taken_for_the_default(load):
    model = load(files={"0/model.py": HEADER.replace("* 2", "* 3")}, version=0)
    assert model.infer({"x": [1]})["y"].tolist() == [3]


def test_a_version_can_be_chosen(load):
    files = {"2/model.py": HEADER.replace("* 2", "* 3")}
    models = load(files=files), load(files=files, version=1)
    assert ys(model.infer({"x": [1]}) for model in models) == [[3], [2]]


@pytest.mark.parametrize(
    "body", [CALLER, "async def execute(self, r): return [await other(r[0]).async_exec()]"]
)
def test_a_function_or_another_model_stands_in_for_one_that_is_called(load, body):
    stand_ins = lambda inputs: {"y": inputs["x"] + 1}, load().infer
    callers = [load(body, calls={"other": stand_in}) for stand_in in stand_ins]
    assert ys(caller.infer({"x": [5]}) for caller in callers) == [[6], [10]]


def test_a_stand_in_that_fails_or_is_missing_gives_a_response_with_an_error(load):
    def busy(inputs):
        raise ShoalError("busy", Code.UNAVAILABLE)

    assert ys(load(CALLER, calls={"other": busy}).stream({"x": [1]})) == ["busy"]
    with pytest.raises(ShoalError, match="'other' is not loaded; give it a stand-in"):
        load(CALLER).infer({"x": [1]})


def test_a_decoupled_stand_in_is_read_or_cancelled(load):
    body = """
        def execute(self, requests):
            responses, seen = other(requests[0]).exec(decoupled=True), []
            for response in responses:
                y = pb.get_output_tensor_by_name(response, "y")
                seen.append(y.as_numpy()[0] if y else -1 - response.has_error())
                if len(seen) == 4 and y:
                    responses.cancel()
            return [answer(seen)]
    """
    stand_ins = load(COUNTING, DECOUPLED).stream, lambda inputs: ({"y": [n]} for n in count())
    callers = [load(body, calls={"other": stand_in}) for stand_in in stand_ins]
    assert ys(caller.infer({"x": [2]}) for caller in callers) == [[0, 1, -1], [0, 1, 2, 3, -2]]


def test_stand_ins_can_be_unloaded_and_loaded(load):
    model = load("def is_ready(self): return pb.is_model_ready('other')", calls={"other": dict})
    pb.unload_model("other")
    assert not model.is_ready()
    pb.load_model("other")
    assert model.is_ready()


def test_each_model_has_its_own_metrics(load):
    body = """
        def execute(self, requests):
            family = pb.MetricFamily("sum_total", "", pb.MetricFamily.COUNTER)
            family.Metric({"of": "x"}).increment(x(requests[0]).sum())
            return [answer([0])]
    """
    used, unused = load(body), load(body)
    used.infer({"x": [2, 3]})
    assert (used.metrics(), unused.metrics()) == ({'sum_total{of="x"}': 5}, {})


def test_a_model_for_a_gpu_is_tested_on_the_cpu(tmp_path):
    (tmp_path / "1").mkdir()
    (tmp_path / "1/ampere.py").write_text(HEADER + "    def initialize(self, a): self.args = a")
    (tmp_path / "config.pbtxt").write_text(
        CONFIG + 'instance_group { kind: KIND_GPU gpus: 3 profile: "MIG-1g.10gb" }'
        'cc_model_filenames { key: "8.0" value: "ampere.py" }'
    )
    with Model(tmp_path) as model:
        assert model.infer({"x": np.int32([2])})["y"].tolist() == [4]
        assert model.instance.args["model_instance_kind"] == "CPU"

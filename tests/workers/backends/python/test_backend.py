"""How the Python backend loads a model, calls it, and lends it inputs."""

import json
import sys
import textwrap
import threading

import numpy as np
import pytest

from shoal.errors import Code, ShoalError
from shoal.workers.backends.python.imports import prepare_imports
from shoal.workers.backends.python.pb_utils import Tensor
from shoal.workers.backends.python.pb_utils.copy_on_write import MIN_BYTES
from shoal.workers.backends.python.pb_utils.lending import TensorLender
from tests.support.backends import Instance, isolated_imports, write_model

CONFIG = """backend: "python"
input { name: "x" data_type: TYPE_INT64 dims: [-1] }
output { name: "y" data_type: TYPE_INT64 dims: [-1] }
"""
HEADER = """import asyncio, copy, numpy as np, triton_python_backend_utils as pb
def x(request): return pb.get_input_tensor_by_name(request, "x")
def answer(y, **options): return pb.InferenceResponse([pb.Tensor("y", np.array(y))], **options)
class TritonPythonModel:
    def execute(self, requests): return [answer([0]) for _ in requests]
"""


@pytest.fixture
def load(tmp_path):
    """Loads a model whose class ends with `body`, which starts on line 6 of its file."""

    def load(body="", config=CONFIG, files=None):
        source = HEADER + textwrap.indent(textwrap.dedent(body).strip(), "    ")
        files = {"1/model.py": source} | (files or {})
        return Instance(write_model(tmp_path / "m", config, files))

    with isolated_imports():
        yield load


def model_object(instance):
    return instance.backend.model


def test_initialize_gets_tritons_arguments_and_finalize_is_called(load, tmp_path):
    model = load("""
        def initialize(self, args): self.args, self.folder = args, pb.get_model_dir()
        def finalize(self): self.finalized = True
    """)
    model.backend.finalize()
    seen = model_object(model)
    assert json.loads(seen.args.pop("model_config"))["input"][0]["dims"] == [-1]
    assert seen.args == {
        "model_instance_kind": "CPU",
        "model_instance_name": "m_0",
        "model_instance_device_id": "0",
        "model_repository": str(tmp_path / "m"),
        "model_version": "1",
        "model_name": "m",
    }
    assert seen.folder == str(tmp_path / "m" / "1")
    assert seen.finalized


def test_sibling_and_relative_imports_work_and_leave_no_bytecode(load, tmp_path):
    sys.dont_write_bytecode = False
    model = load(
        """
        import beside, above
        from .relative import n
        def execute(self, requests): return [answer([self.beside.n, self.above.n, self.n])]
        """,
        files={"1/beside.py": "n = 1", "above.py": "n = 2", "1/relative.py": "n = 3"},
    )
    assert model.infer(x=[0])["y"].tolist() == [1, 2, 3]
    assert type(model_object(model)).__module__ == "1.model"
    assert not list(tmp_path.rglob("__pycache__"))


def test_default_model_filename_chooses_the_file(load):
    config = CONFIG + 'default_model_filename: "other.py"'
    model = load(config=config, files={"1/other.py": HEADER.replace("[0]", "[7]")})
    assert model.infer(x=[0])["y"].tolist() == [7]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def broken(:", "1/model.py, line 6: SyntaxError: invalid syntax"),
        ("import absent_", "1/model.py, line 6: ModuleNotFoundError: No module named 'absent_'"),
        ("import helper", "1/helper.py, line 2: ZeroDivisionError: division by zero"),
        ("raise SystemExit(3)", "1/model.py, line 6: SystemExit: 3"),
        ("def __init__(self): raise KeyError", "1/model.py, line 6: KeyError"),
        (
            "def initialize(self, args):\n  copy.copy(args)['k']",
            "1/model.py, line 7: KeyError: 'k'",
        ),
        (
            "def auto_complete_config(config): config.add_input({'name': 'z'})",
            "1/model.py, line 6: ValueError: input 'z' needs 'data_type'",
        ),
        ("del execute", "1/model.py: TritonPythonModel must have an execute method"),
    ],
)
def test_a_failed_load_names_the_models_own_file_and_line(load, body, message):
    with pytest.raises(ShoalError) as raised:
        load(body, files={"1/helper.py": "\n1 / 0"})
    assert raised.value.message == message


def test_a_file_without_the_class_is_refused(load):
    with pytest.raises(ShoalError, match="must define a class called TritonPythonModel"):
        load(files={"1/model.py": "class Model: ..."})


def test_auto_complete_config_declares_tensors_and_batching(load):
    spec = load(
        """
        @staticmethod
        def auto_complete_config(config):
            config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [2], "optional": True})
            config.add_output({"name": "y", "data_type": "TYPE_STRING", "dims": [-1]})
            config.set_max_batch_size(4)
            config.set_dynamic_batching()
            return config
        """,
        'backend: "python" input { name: "x" }',
    ).spec
    (x,), (y,) = spec.inputs, spec.outputs
    assert (x.datatype, x.dims, x.optional, y.datatype) == ("FP32", (2,), True, "BYTES")
    assert (spec.max_batch_size, spec.batching.preferred_rows) == (4, (4,))


def test_auto_complete_config_must_return_the_config(load):
    with pytest.raises(ShoalError, match=r"must return the ModelConfig .* not NoneType"):
        load("def auto_complete_config(config): pass")


def test_a_model_sees_the_fields_of_a_request(load):
    model = load("def execute(self, requests): self.seen, = requests; return [answer([0])]")
    fields = {"id": "a", "correlation_id": "s", "flags": 1, "timeout_us": 5}
    model.execute(model.request({"x": [1]}, parameters={"k": "é", "n": 1.5}, **fields))
    seen = model_object(model).seen
    assert (seen.request_id(), seen.correlation_id()) == ("a", "s")
    assert (seen.flags(), seen.timeout(), seen.is_cancelled()) == (1, 5, False)
    assert seen.parameters() == '{"k":"é","n":1.5}'
    assert seen.requested_output_names() == {"y"}


def test_each_request_gets_its_own_response_or_error(load):
    model = load("""
        def execute(self, requests):
            error = pb.TritonError("no such thing", pb.TritonError.NOT_FOUND)
            return [answer([1], parameters={"k": True}), answer([2], error=error), "oops"]
    """)
    good, failed, wrong = model.execute(*[{"x": [0]}] * 3)
    assert (good.outputs["y"].tolist(), good.parameters) == ([1], {"k": True})
    assert (failed.message, failed.code) == ("no such thing", Code.NOT_FOUND)
    assert wrong.message.endswith("must return an InferenceResponse for each request, not str")


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("(answer([1]),) * 2", "a list of InferenceResponse, not tuple"),
        ("answer([1])", "a list of InferenceResponse, not InferenceResponse"),
        ("[answer([1])]", "one response for each request, but gave 1 for 2"),
    ],
)
def test_a_wrong_return_value_fails_the_batch_and_says_why(load, returned, message):
    model = load(f"def execute(self, requests): return {returned}")
    with pytest.raises(ShoalError, match=message) as raised:
        model.execute({"x": [0]}, {"x": [0]})
    assert raised.value.code == Code.INTERNAL


def test_async_execute_keeps_one_loop_that_runs_between_batches(load):
    model = load("""
        async def execute(self, requests):
            self.loop = asyncio.get_running_loop()
            await asyncio.sleep(0)
            return [answer(x(request).as_numpy() + 1) for request in requests]
    """)
    assert model.infer(x=[1])["y"].tolist() == [2]
    loop, ran = model_object(model).loop, threading.Event()
    loop.call_soon_threadsafe(ran.set)
    assert ran.wait(10)
    assert model.infer(x=[2])["y"].tolist() == [3]
    assert model_object(model).loop is loop


@pytest.mark.parametrize(
    ("raised", "seen"),
    [("KeyError", KeyError), ("SystemExit", SystemExit), ("asyncio.CancelledError", ShoalError)],
)
def test_whatever_async_execute_raises_reaches_the_worker(load, raised, seen):
    model = load(f"async def execute(self, requests): raise {raised}")
    for _ in range(2):
        with pytest.raises(seen):
            model.infer(x=[0])


def test_a_write_to_an_input_shows_in_the_model_and_nowhere_else(load):
    model = load("""
        def execute(self, requests):
            x(requests[0]).as_numpy()[0] += 10
            return [answer(x(requests[0]).as_numpy())]
    """)
    request = model.request({"x": np.array([1, 2])})
    for _ in range(2):  # A request may be run again after its batch fails.
        assert model.execute(request)[0].outputs["y"].tolist() == [11, 2]


@pytest.mark.parametrize(
    "keeper",
    [
        "lambda request=requests[0]: x(request).as_numpy()",
        "x(requests[0]).as_numpy",
        "x(requests[0]).as_numpy().view",
        "copy.copy(x(requests[0])).as_numpy",
        "np.from_dlpack(x(requests[0])).view",
        "pb.InferenceResponse(requests[0].inputs()).output_tensors()[0].as_numpy",
        "pb.InferenceRequest('', 0, requests[0].inputs(), [], 'other').inputs()[0].as_numpy",
    ],
)
@pytest.mark.parametrize("size", [2, MIN_BYTES])
def test_an_input_that_the_model_keeps_outlives_its_shared_memory(load, keeper, size):
    model = load(f"def execute(self, requests): self.read = {keeper}; raise KeyError")
    memory = np.resize([1, 2], size)
    with pytest.raises(KeyError):
        model.infer(x=memory)
    memory[:] = 0
    assert model_object(model).read().tolist() == [1, 2] * (size // 2)


class SpiedView(np.ndarray):
    """Calls `on_copy` before each copy of itself."""

    def copy(self):
        self.on_copy()
        return np.array(self)


def lend_spied(lender, on_copy):
    view = np.resize([1, 2], MIN_BYTES).view(SpiedView)
    view.on_copy = on_copy
    return view, lender.lend("x", view)


def test_a_large_input_is_copied_only_if_it_is_read_or_kept():
    lender, copied = TensorLender(), []
    lend_spied(lender, lambda: copied.append("dropped"))[1].shape()
    lend_spied(lender, lambda: copied.append("read"))[1].as_numpy()
    _, kept = lend_spied(lender, lambda: copied.append("kept"))
    lender.end_loans()
    assert isinstance(kept, Tensor)
    assert kept.as_numpy() is kept.as_numpy()
    assert copied == ["read", "kept"]


def test_a_loan_does_not_end_while_a_models_thread_is_copying():
    lender, copying, resume, arrays = TensorLender(), threading.Event(), threading.Event(), []

    def pause_the_first_copy():
        if not copying.is_set():
            copying.set()
            resume.wait(10)

    def end_loans_and_reuse():
        lender.end_loans()
        view[:] = 0

    view, tensor = lend_spied(lender, pause_the_first_copy)
    reader = threading.Thread(target=lambda: arrays.append(tensor.as_numpy()))
    worker = threading.Thread(target=end_loans_and_reuse)
    reader.start()
    assert copying.wait(10)
    worker.start()
    worker.join(0.05)  # Time enough to go wrong; when all is well it is still waiting.
    resume.set()
    reader.join()
    worker.join()
    assert arrays[0].tolist() == [1, 2] * (MIN_BYTES // 2)


@pytest.mark.parametrize(("mode", "searched"), [(0o755, True), (0o1777, False)])
def test_a_working_folder_that_anyone_can_write_to_is_not_searched(
    tmp_path, monkeypatch, mode, searched
):
    tmp_path.chmod(mode)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    prepare_imports("1", [tmp_path / "m"])
    assert (str(tmp_path) in sys.path) == searched

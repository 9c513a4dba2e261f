"""What Python models that were written for Triton rely on, in their imports and their calls."""

import textwrap

import pytest

from tests.support.server import Server, in_thread, tensor, wait_for
from tests.support.servers.action_models import Repository, option

pytestmark = pytest.mark.slow

CONFIG = """backend: "python" max_batch_size: 1
input { name: "x" data_type: TYPE_INT64 dims: 1 }
output [{ name: "y" data_type: TYPE_INT64 dims: -1 }, { name: "z" data_type: TYPE_INT64 dims: 1 }]
"""
DECOUPLED = "model_transaction_policy { decoupled: true }"
HEADER = """import asyncio, os, threading, time, numpy as np, triton_python_backend_utils as pb
def answer(**values):
    return pb.InferenceResponse([pb.Tensor(k, np.array([v], np.int64)) for k, v in values.items()])
def call(model, request):
    return pb.InferenceRequest("", 0, request.inputs(), ["y", "z"], model)
def firsts(responses):
    return [t.as_numpy().item() for one in responses for t in one.output_tensors()[:1]]
class TritonPythonModel:
"""
OWN = ["config", "utils", "workers", "ipc", "shoal", "msgspec", "posix_ipc", "ml_dtypes"]
MODELS = {
    "importer": f"""
        async def execute(self, requests):
            import common, both, {", ".join(OWN)}
            return [answer(y=[one.K for one in (common, both, {", ".join(OWN)})])]
    """,
    "leaf": "def execute(self, requests): return [answer(z=[9], y=[11])]",
    "first": """
        def execute(self, requests):
            return [answer(y=firsts([call("leaf", requests[0]).exec()]))]
    """,
    "meeting": """
        senders = []
        def execute(self, requests):  # It answers nobody until four have come.
            self.senders.append(requests[0].get_response_sender())
            if len(self.senders) == 4:
                for number, sender in enumerate(self.senders):
                    sender.send(answer(y=[number]))
                    sender.send(flags=1)
    """,
    "overlapping": """
        async def execute(self, requests):
            stream = await call("meeting", requests[0]).async_exec(decoupled=True)
            return [answer(y=firsts(stream) + firsts(stream))]
    """,
}
MORE = {"meeting": DECOUPLED, "overlapping": option("max_concurrent_batches", 4)}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    top = tmp_path_factory.mktemp("triton_models")
    repository = Repository(top)
    for model, body in MODELS.items():
        repository.write(f"{model}/config.pbtxt", CONFIG + MORE.get(model, ""))
        source = HEADER + textwrap.indent(textwrap.dedent(body), "    ")
        repository.write(f"{model}/1/model.py", source)
    for number, name in enumerate(OWN):
        repository.write(f"importer/1/{name}.py", f"K = {number}")
    repository.write("importer/1/both.py", "K = -1")
    (top / "common.py").write_text("K = 50")
    (top / "both.py").write_text("K = 60")
    (top / "1").mkdir()
    (top / "1/model.py").write_text("raise RuntimeError('this is some other model')")
    with Server(repository, launcher=["env", f"--chdir={top}"]) as server:
        yield server


def ask(server, model):
    return server.infer(model, tensor("x", "INT64", [1, 1], [0])).outputs


def test_a_model_imports_from_the_working_folder_and_then_its_own_modules(server):
    assert ask(server, "importer")["y"] == [50, 60, *range(len(OWN))]


def test_outputs_come_in_the_models_order(server):
    assert list(ask(server, "leaf")) == ["z", "y"]
    assert ask(server, "first")["y"] == [9]


def test_four_batches_wait_for_their_streams_at_once_and_read_them_twice(server):
    asked = [in_thread(ask, server, "overlapping") for _ in range(4)]
    assert sorted(one.result()["y"] for one in asked) == [[n, n] for n in range(4)]
    wait_for(lambda: server.statistics("overlapping")["inference_stats"]["success"]["count"] == 4)

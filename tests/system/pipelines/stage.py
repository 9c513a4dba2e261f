"""Repositories of actors (models/actor.py), and ways to direct them."""

import http.client
import inspect
import json
import socket
import textwrap
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.backends import write_model
from tests.support.server import HOST, LIMIT_S, Server, tensor, wait_for
from tests.system.pipelines.models import actor

ASYNC = "TritonPythonModel = AsyncModel"
DECOUPLED = "model_transaction_policy { decoupled: true }\n"
ITERATIVE = "sequence_batching { iterative_sequence: true }\n"
X = 'input { name: "x" data_type: TYPE_INT32 dims: [-1, -1] }\n'
Z = 'input { name: "z" data_type: TYPE_INT32 dims: [-1, -1] optional: true }\n'
Y = 'output { name: "y" data_type: TYPE_INT32 dims: [-1, -1] }\n'
BATCHED = "max_batch_size: 4\n" + (X + Y).replace("[-1, -1]", "-1")
# What a process keeps of its arena however long it is idle.
RESTING_BYTES = 64 << 10


def add_actor(root, name, config="", code="", signature=X + Z + Y, versions=(1,)):
    source = f"{Path(actor.__file__).read_text()}\n{textwrap.dedent(code)}\n"
    files = {f"{version}/model.py": source for version in versions}
    write_model(root / name, f'backend: "python"\n{signature}{config}', files)


def step(model, inputs, output, version=-1):
    """`inputs` is the tensor that becomes x, or a map."""
    inputs = {"x": inputs} if isinstance(inputs, str) else inputs
    maps = "".join(f'input_map {{ key: "{k}" value: "{v}" }} ' for k, v in inputs.items())
    maps += f'output_map {{ key: "y" value: "{output}" }}'
    return f'step {{ model_name: "{model}" model_version: {version} {maps} }}\n'


def add_ensemble(root, name, *steps, signature=X + Y):
    config = f'platform: "ensemble"\n{signature}ensemble_scheduling {{\n{"".join(steps)}}}'
    write_model(root / name, config, {})


def add_chain(root, name, *models, signature=X + Y):
    links = ["x", *(f"link{index}" for index in range(len(models) - 1)), "y"]
    add_ensemble(root, name, *map(step, models, links, links[1:]), signature=signature)


@contextmanager
def own_desk(folder):
    """For the test and for any server that it starts."""
    (folder / "desk").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DESK", str(folder / "desk"))
        yield


def shared_stage(populate, *flags, params=None):
    """Fixtures: a server for a module, and the same with a clear desk for each test."""

    @pytest.fixture(scope="module", params=params)
    def running(request, tmp_path_factory):
        folder = tmp_path_factory.mktemp("stage")
        root = folder / "models"
        populate(root)
        explicit = ["--model-control-mode=explicit", "--load-model=*"]
        varied = [request.param] if params else []
        with own_desk(folder), Server(root, *explicit, *flags, *varied) as server:
            server.root = root
            yield server

    @pytest.fixture
    def server(running):
        logged = len(running.log)
        for path in actor.desk().iterdir():
            path.unlink()
        yield running
        print(running.log[logged:])

    return running, server


def cast(scripts):
    return {model: textwrap.dedent(inspect.getsource(one)) for model, one in scripts.items()}


def row(name, *values):
    return tensor(name, "INT32", [1, len(values)], list(values))


def play(server, model, x=0, /, **scripts):
    """Each keyword names a model, and gives the script that it is to run."""
    return server.infer(model, row("x", x), parameters=cast(scripts))


def heard(name):
    """Wait for a note, and return its value."""
    wait_for(lambda: actor.noted(name), f"the note {name!r}", limit_s=20)
    return json.loads((actor.desk() / name).read_text())


def successes(server, model):
    return server.statistics(model)["inference_stats"]["success"]["count"]


def wait_until_memory_is_returned(server):
    processes = len(server.workers()) + len(server.frontends())
    wait_for(lambda: server.shared_bytes() <= processes * RESTING_BYTES, "idle memory", limit_s=20)


class Events:
    """`/generate_stream`, read one event at a time. Leaving the `with` block hangs up."""

    def __init__(self, server, model, x=0, /, **scripts):
        self.connection = http.client.HTTPConnection(HOST, server.port, timeout=LIMIT_S)
        self.connection.connect()
        # A fixed buffer, or the kernel would hide many megabytes of a reader's slowness.
        self.connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 << 10)
        body = json.dumps({"x": x, **cast(scripts)})
        self.connection.request("POST", f"/v2/models/{model}/generate_stream", body)
        self.response = None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self.response is not None:
            self.response.close()
        self.connection.close()

    def __iter__(self):
        return self

    def __next__(self):
        """The next event's y, or its error."""
        self.response = self.response or self.connection.getresponse()
        assert self.response.status == 200, self.response.read()
        if not (line := self.response.readline()):
            raise StopIteration
        assert line.startswith(b"data: ") and self.response.readline() == b"\n"
        event = json.loads(line.removeprefix(b"data: "))
        return event["error"] if "error" in event else event["y"]


def events(server, model, x=0, /, **scripts):
    with Events(server, model, x, **scripts) as stream:
        return list(stream)


def generate(server, model, x=0, /, **scripts):
    return server.post(f"/v2/models/{model}/generate", {"x": x, **cast(scripts)})

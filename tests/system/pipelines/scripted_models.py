"""Writes repositories of scripted models (models/scripted.py), and sends scripts to them."""

import http.client
import inspect
import json
import socket
import textwrap
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.backends import write_model
from tests.support.server import HOST, LIMIT_S, tensor, wait_for
from tests.support.servers.action_models import borrowed, explicit_server, load_all
from tests.system.pipelines.models import scripted

ASYNC = "TritonPythonModel = AsyncModel"
DECOUPLED = "model_transaction_policy { decoupled: true }\n"
ITERATIVE = "sequence_batching { iterative_sequence: true }\n"
X = 'input { name: "x" data_type: TYPE_INT32 dims: [-1, -1] }\n'
Z = 'input { name: "z" data_type: TYPE_INT32 dims: [-1, -1] optional: true }\n'
Y = 'output { name: "y" data_type: TYPE_INT32 dims: [-1, -1] }\n'
BATCHED = "max_batch_size: 4\n" + (X + Y).replace("[-1, -1]", "-1")
# The shared memory that a process keeps however long it is idle.
RESTING_BYTES = 64 << 10


def add_model(root, name, config="", code="", signature=X + Z + Y, versions=(1,)):
    """Write a scripted model.

    `config` is appended to its config.pbtxt, and `code` to its model.py.
    """
    # The server may have started before this module's notes had a folder.
    setting = f"os.environ['NOTES_DIR'] = {str(scripted.notes_dir())!r}"
    source = f"{Path(scripted.__file__).read_text()}\n{setting}\n{textwrap.dedent(code)}\n"
    files = {f"{version}/model.py": source for version in versions}
    write_model(root / name, f'backend: "python"\n{signature}{config}', files)


def step(model, inputs, output, version=-1):
    """Return the config.pbtxt text of an ensemble's step.

    `inputs` is the name of the tensor that becomes the step's `x`, or a whole input map.
    """
    inputs = {"x": inputs} if isinstance(inputs, str) else inputs
    maps = "".join(f'input_map {{ key: "{k}" value: "{v}" }} ' for k, v in inputs.items())
    maps += f'output_map {{ key: "y" value: "{output}" }}'
    return f'step {{ model_name: "{model}" model_version: {version} {maps} }}\n'


def add_ensemble(root, name, *steps, signature=X + Y):
    config = f'platform: "ensemble"\n{signature}ensemble_scheduling {{\n{"".join(steps)}}}'
    write_model(root / name, config, {})


def add_chain(root, name, *models, signature=X + Y):
    """Write an ensemble that passes `x` through these models in turn."""
    links = ["x", *(f"link{index}" for index in range(len(models) - 1)), "y"]
    add_ensemble(root, name, *map(step, models, links, links[1:]), signature=signature)


@contextmanager
def notes_in(folder):
    """Keep in `folder` the notes of the test, and those of the models that it adds meanwhile."""
    (folder / "notes").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NOTES_DIR", str(folder / "notes"))
        yield


def server_fixtures(populate, *flags):
    """Return two fixtures for a module whose models `populate(root)` writes.

    The first keeps those models loaded for the whole module, and must be bound to the name
    `running`. It uses the shared server unless there are `flags`. The second gives that server to
    one test, with no notes left from earlier tests.
    """

    @pytest.fixture(scope="module")
    def running(request, tmp_path_factory):
        folder = tmp_path_factory.mktemp("pipelines")
        if flags:
            serving = explicit_server(folder, *flags)
        else:
            serving = borrowed(request.getfixturevalue("shared_server"))
        with notes_in(folder), serving as server:
            populate(server.repository.root)
            load_all(server)
            yield server

    @pytest.fixture
    def server(running):
        logged = len(running.log)
        for path in scripted.notes_dir().iterdir():
            path.unlink()
        yield running
        print(running.log[logged:])

    return running, server


def as_parameters(scripts):
    """Turn scripts, by model name, into the request parameters that make the models run them."""
    return {model: textwrap.dedent(inspect.getsource(one)) for model, one in scripts.items()}


def row(name, *values):
    return tensor(name, "INT32", [1, len(values)], list(values))


def infer_with(server, model, x=0, /, **scripts):
    """Send `x` to a model. Each keyword names a model, and gives the script that it is to run."""
    return server.infer(model, row("x", x), parameters=as_parameters(scripts))


def wait_for_note(name):
    """Wait for a note, and return its value."""
    wait_for(lambda: scripted.noted(name), f"the note {name!r}", limit_s=20)
    return json.loads((scripted.notes_dir() / name).read_text())


def successes(server, model):
    return server.statistics(model)["inference_stats"]["success"]["count"]


def wait_until_memory_is_returned(server):
    processes = len(server.workers()) + len(server.frontends())
    wait_for(lambda: server.shared_bytes() <= processes * RESTING_BYTES, "idle memory", limit_s=20)


class EventStream:
    """`/generate_stream`, read one event at a time. Leaving the `with` block hangs up."""

    def __init__(self, server, model, x=0, /, **scripts):
        self.connection = http.client.HTTPConnection(HOST, server.port, timeout=LIMIT_S)
        self.connection.connect()
        # A fixed buffer, or the kernel would hide many megabytes of a reader's slowness.
        self.connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 << 10)
        body = json.dumps({"x": x, **as_parameters(scripts)})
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
        """Return the next event's `y`, or its error."""
        self.response = self.response or self.connection.getresponse()
        assert self.response.status == 200, self.response.read()
        if not (line := self.response.readline()):
            raise StopIteration
        assert line.startswith(b"data: ") and self.response.readline() == b"\n"
        event = json.loads(line.removeprefix(b"data: "))
        return event["error"] if "error" in event else event["y"]


def events(server, model, x=0, /, **scripts):
    """Return the `y`, or the error, of each event that `/generate_stream` sends."""
    with EventStream(server, model, x, **scripts) as stream:
        return list(stream)


def generate(server, model, x=0, /, **scripts):
    return server.post(f"/v2/models/{model}/generate", {"x": x, **as_parameters(scripts)})

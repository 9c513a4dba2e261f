"""Repositories of models that a test controls through its requests, and ways to call them.

Every model is models/action_model.py. A request names an action, such as "echo hello", "segfault"
or "wait GATE", and the reply is a report of which worker performed it.
"""

import json
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.support.server import Server, alive, in_thread, tensor, wait_for

EXPLICIT = "--model-control-mode=explicit"
SIGNATURE = """backend: "python" max_batch_size: 4
input { name: "action" data_type: TYPE_STRING dims: 1 }
output { name: "report" data_type: TYPE_STRING dims: 1 }
"""
# A batch runs only when it has four requests, so the test chooses which requests share one.
BATCHES_OF_FOUR = "dynamic_batching { max_queue_delay_microseconds: 60000000 }"
ALL_VERSIONS = "version_policy { all {} }"
SECOND_REVISION = "REVISION = 'second'"

_SOURCE = (Path(__file__).parent / "models/action_model.py").read_text()


def option(name, value):
    """Return the config.pbtxt text that sets the parameter `shoal.NAME`."""
    return f'parameters {{ key: "shoal.{name}" value {{ string_value: "{value}" }} }}\n'


def instances(count):
    return f"instance_group {{ kind: KIND_CPU count: {count} }}\n"


def on_initialize(statement):
    """Return code for `Repository.add` that runs this statement in the model's `initialize`."""
    return f"def on_initialize(): {statement}\n"


class Repository:
    """A model repository in `folder`, with a folder beside it for the journal and the gates."""

    def __init__(self, folder):
        self.root = folder / "models"
        self.control_dir = folder / "control"
        self.root.mkdir(parents=True)
        self.control_dir.mkdir()
        (self.control_dir / "journal").touch()

    def __str__(self):
        return str(self.root)

    def add(self, model, config="", code="", versions=(1,)):
        """Write a model. `config` is appended to its config.pbtxt, and `code` to each model.py."""
        self.configure(model, config)
        for version in versions:
            self.write_code(model, code, version)
        return self

    def configure(self, model, config):
        self.write(f"{model}/config.pbtxt", SIGNATURE + config)

    def write_code(self, model, code, version=1):
        self.write(f"{model}/{version}/model.py", self.source(code))

    def source(self, code=""):
        return _SOURCE.replace("@CONTROL_DIR@", str(self.control_dir)) + code

    def write(self, name, content):
        """Replace a file in one step, so that a polling server never reads half of it."""
        staged, path = self.control_dir / "staged", self.root / name
        staged.write_bytes(content.encode() if isinstance(content, str) else content)
        path.parent.mkdir(parents=True, exist_ok=True)
        staged.replace(path)

    def remove(self, name):
        shutil.rmtree(self.root / name)

    def clear(self):
        """Delete the models, close every gate and empty the journal."""
        for path in [*self.root.iterdir(), *self.control_dir.iterdir()]:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        (self.control_dir / "journal").touch()

    def open_gate(self, gate):
        """Let the models that wait at this gate go on."""
        (self.control_dir / gate).touch()

    def journal(self, model, event=None):
        """Return what the model has recorded: `initialize`, `execute` and `finalize` events."""
        lines = (self.control_dir / "journal").read_text().split("\n")[:-1]
        notes = [SimpleNamespace(**json.loads(line)) for line in lines]
        return [note for note in notes if note.model == model and event in (None, note.event)]

    def batches(self, model):
        """Return the actions of each batch that the model has begun."""
        return [note.actions for note in self.journal(model, "execute")]

    def pids(self, model):
        """Return the pids of the model's living workers that have got as far as `initialize`."""
        started = (note.pid for note in self.journal(model, "initialize"))
        return {pid for pid in started if psutil.pid_exists(pid)}


@contextmanager
def explicit_server(folder, *flags, **options):
    """Start a server in explicit mode with no models. Its `repository` is in `folder`."""
    repository = Repository(folder)
    with Server(repository, EXPLICIT, "--exit-timeout-secs=2", *flags, **options) as server:
        server.repository = repository
        yield server


@contextmanager
def borrowed(server):
    """Lend an `explicit_server`, and afterwards unload and delete every model that was added."""
    logged = len(server.log)
    try:
        yield server
    finally:
        print(server.log[logged:])  # pytest shows it if the test failed.
        for name in {entry["name"] for entry in server.post("/v2/repository/index").json}:
            unload(server, name)
        wait_for(lambda: not server.workers(), "the workers to exit")
        server.repository.clear()


def own_server_fixtures(*flags):
    """Return two fixtures for a module whose tests need a server with these flags.

    The first runs the server for the whole module, and must be bound to the name `running`. The
    second lends it to one test.
    """

    @pytest.fixture(scope="module")
    def running(tmp_path_factory):
        with explicit_server(tmp_path_factory.mktemp("server"), *flags) as server:
            yield server

    @pytest.fixture
    def server(running):
        with borrowed(running):
            yield running

    return running, server


def load_all(server):
    """Load every model of the server's repository, all at once."""
    names = [folder.name for folder in server.repository.root.iterdir()]
    for loading in [in_thread(load, server, name) for name in names]:
        reply = loading.result()
        assert reply.status == 200, reply.error


def load(server, model, **parameters):
    return server.post(f"/v2/repository/models/{model}/load", {"parameters": parameters})


def unload(server, model):
    assert server.post(f"/v2/repository/models/{model}/unload").status == 200


def deploy(server, model, config="", code="", versions=(1,)):
    """Add a model to the repository of an `explicit_server`, and load it."""
    server.repository.add(model, config, code, versions)
    reply = load(server, model)
    assert reply.status == 200, reply.error


def index(server, model):
    """Return the state and the reason that the repository index gives for each of the model's
    versions.
    """
    entries = [one for one in server.post("/v2/repository/index").json if one["name"] == model]
    return {one.get("version"): (one.get("state"), one.get("reason", "")) for one in entries}


def send(server, model, action="", **fields):
    """Ask a model to perform an action, and return the HTTP reply."""
    return server.infer(model, tensor("action", "BYTES", [1, 1], [action]), **fields)


def report(reply):
    """Return the report in a reply: its `model`, `version`, `revision`, `pid` and `result`."""
    return SimpleNamespace(**json.loads(reply.outputs["report"][0]))


def ask(server, model, action=""):
    """Have a model perform an action, which must succeed, and return its report."""
    return report(send(server, model, action))


def send_together(server, model, *actions):
    """Send these actions at the same time, and return their replies in the same order."""
    futures = [in_thread(send, server, model, action) for action in actions]
    return [future.result() for future in futures]


def start_action(server, repository, model, action, **fields):
    """Send an action, wait until the model has begun it, and return a future of the reply."""
    future = in_thread(send, server, model, action, **fields)
    wait_for(lambda: [action] in repository.batches(model), f"{action!r} to begin")
    return future


def wait_until_queued(server, model, count):
    series = f'nv_inference_pending_request_count{{model="{model}",version="1"}}'
    wait_for(lambda: server.metrics()[series] == count, f"{count} queued requests")


def wait_until_gone(processes):
    wait_for(lambda: not any(map(alive, processes)), f"the end of {processes}", limit_s=20)


@contextmanager
def steady_calls(server, model):
    """Call a model without pause during the block, and yield the growing list of reports.

    Every call must succeed, and the server must stay ready.
    """
    reports, over = [], threading.Event()

    def call():
        while not over.is_set():
            reports.append(ask(server, model))
            assert server.ready()

    def one_more():
        count = len(reports)
        wait_for(lambda: len(reports) > count or caller.done(), "another call")

    caller = in_thread(call)
    try:
        one_more()
        yield reports
        one_more()
    finally:
        over.set()
    caller.result()

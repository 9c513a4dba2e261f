"""Repositories of models that obey orders (models/probe.py), and ways to talk to them."""

import json
import shutil
import threading
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.support.server import Server, alive, tensor, wait_for

EXPLICIT = "--model-control-mode=explicit"
SIGNATURE = """backend: "python" max_batch_size: 4
input { name: "order" data_type: TYPE_STRING dims: 1 }
output { name: "report" data_type: TYPE_STRING dims: 1 }
"""
# A batch leaves only when it has four requests, so the test chooses which share one.
FOURS = "dynamic_batching { max_queue_delay_microseconds: 60000000 }"
ALL_VERSIONS = "version_policy { all {} }"
SECOND_EDITION = "EDITION = 'second'"

_PROBE = (Path(__file__).parent / "models/probe.py").read_text()


def option(name, value):
    return f'parameters {{ key: "shoal.{name}" value {{ string_value: "{value}" }} }}\n'


def instances(count):
    return f"instance_group {{ kind: KIND_CPU count: {count} }}\n"


def on_initialize(statement):
    return f"def on_initialize(): {statement}\n"


class Repository:
    def __init__(self, folder):
        self.root = folder / "models"
        self.desk = folder / "desk"
        self.root.mkdir(parents=True)
        self.desk.mkdir()
        (self.desk / "journal").touch()

    def __str__(self):
        return str(self.root)

    def add(self, model, config="", code="", versions=(1,)):
        self.configure(model, config)
        for version in versions:
            self.program(model, code, version)
        return self

    def configure(self, model, config):
        self.write(f"{model}/config.pbtxt", SIGNATURE + config)

    def program(self, model, code, version=1):
        self.write(f"{model}/{version}/model.py", self.source(code))

    def source(self, code=""):
        return _PROBE.replace("@DESK@", str(self.desk)) + code

    def write(self, name, content):
        staged, path = self.desk / "staged", self.root / name
        staged.write_bytes(content.encode() if isinstance(content, str) else content)
        path.parent.mkdir(parents=True, exist_ok=True)
        staged.replace(path)

    def remove(self, name):
        shutil.rmtree(self.root / name)

    def open(self, gate):
        (self.desk / gate).touch()

    def journal(self, model, event=None):
        lines = (self.desk / "journal").read_text().split("\n")[:-1]
        notes = [SimpleNamespace(**json.loads(line)) for line in lines]
        return [note for note in notes if note.model == model and event in (None, note.event)]

    def batches(self, model):
        return [note.orders for note in self.journal(model, "execute")]

    def pids(self, model):
        """Of the model's living workers that have got as far as `initialize`."""
        started = (note.pid for note in self.journal(model, "initialize"))
        return {pid for pid in started if psutil.pid_exists(pid)}


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path)


def shared_server(*flags):
    """A fixture: one server in explicit mode for a module, empty again after each test."""

    @pytest.fixture(scope="module")
    def running(tmp_path_factory):
        repository = Repository(tmp_path_factory.mktemp("shared"))
        with Server(repository, EXPLICIT, "--exit-timeout-secs=2", *flags) as server:
            server.repository = repository
            yield server

    @pytest.fixture
    def server(running):
        logged = len(running.log)
        yield running
        print(running.log[logged:])
        for name in {entry["name"] for entry in running.post("/v2/repository/index").json}:
            unload(running, name)
        wait_for(lambda: not running.workers(), "the workers to exit")
        for folder in running.repository.root.iterdir():
            shutil.rmtree(folder)

    return running, server


def load(server, model, **parameters):
    return server.post(f"/v2/repository/models/{model}/load", {"parameters": parameters})


def unload(server, model):
    assert server.post(f"/v2/repository/models/{model}/unload").status == 200


def deploy(server, model, config="", code="", versions=(1,)):
    server.repository.add(model, config, code, versions)
    reply = load(server, model)
    assert reply.status == 200, reply.error


def index(server, model):
    """Each version's state and reason."""
    entries = [one for one in server.post("/v2/repository/index").json if one["name"] == model]
    return {one.get("version"): (one.get("state"), one.get("reason", "")) for one in entries}


def send(server, model, order="", **fields):
    return server.infer(model, tensor("order", "BYTES", [1, 1], [order]), **fields)


def report(reply):
    return SimpleNamespace(**json.loads(reply.outputs["report"][0]))


def ask(server, model, order=""):
    return report(send(server, model, order))


def later(function, *arguments, **keywords):
    """Call on a thread that does not keep a failed test from ending."""
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments, **keywords))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def together(server, model, *orders):
    futures = [later(send, server, model, order) for order in orders]
    return [future.result() for future in futures]


def running_order(server, repository, model, order, **fields):
    """Send an order, and return its future once the model has begun on it."""
    future = later(send, server, model, order, **fields)
    wait_for(lambda: [order] in repository.batches(model), f"{order!r} to begin")
    return future


def wait_until_queued(server, model, count):
    series = f'nv_inference_pending_request_count{{model="{model}",version="1"}}'
    wait_for(lambda: server.metrics()[series] == count, f"{count} queued requests")


def wait_until_gone(processes):
    wait_for(lambda: not any(map(alive, processes)), f"the end of {processes}", limit_s=20)


@contextmanager
def steady_calls(server, model):
    """Call without pause, and require that every call succeeds and the server stays ready."""
    reports, over = [], threading.Event()

    def call():
        while not over.is_set():
            reports.append(ask(server, model))
            assert server.ready()

    def one_more():
        count = len(reports)
        wait_for(lambda: len(reports) > count or caller.done(), "another call")

    caller = later(call)
    try:
        one_more()
        yield reports
        one_more()
    finally:
        over.set()
    caller.result()

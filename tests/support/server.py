"""Real Shoal processes for tests, and a plain HTTP client for them."""

import http.client
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

HOST = "127.0.0.1"
LIMIT_S = 60
SHOAL = [sys.executable, "-P", "-m", "shoal"]


def wait_for(condition, what="the condition", limit_s=LIMIT_S):
    """Poll `condition`, and return its first true value. Fail after `limit_s`, naming `what`."""
    deadline_s = time.monotonic() + limit_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, f"gave up waiting for {what}"
        time.sleep(0.01)
    return value


def in_thread(function, *arguments, **keywords):
    """Call `function` on a new thread, and return a future of its result.

    The thread is a daemon, so a call that hangs cannot keep a failed test from ending.
    """
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments, **keywords))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@contextmanager
def stopping_callers(callers, over):
    """On exit, set the event `over` and wait for `callers`, futures that end once it is set."""
    try:
        yield
    finally:
        over.set()
        for caller in callers:
            caller.result()


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def tensor(name, datatype, shape, data):
    """Return an input or an output as it appears in the JSON of the HTTP API."""
    return {"name": name, "datatype": datatype, "shape": shape, "data": data}


@dataclass
class Reply:
    """An HTTP response that has been read in full."""

    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        length = int(self.headers.get("Inference-Header-Content-Length", len(self.body)))
        return json.loads(self.body[:length])

    @property
    def error(self):
        return self.json["error"]

    @property
    def outputs(self):
        """Each output's flat data, by name."""
        assert self.status == 200, self.body
        return {output["name"]: output["data"] for output in self.json["outputs"]}


class Server:
    """`with Server(repository, *flags) as server:` serves on free loopback ports, once ready.

    `ready=False` does not wait for readiness. `command` may also be "scheduler" or "frontend".
    `folder` is the runtime folder, and `folder=False` lets the server choose it.
    `launcher` is a command to put before the server's own, such as `taskset`.
    `tls` is the client's `SSLContext`, for a server whose flags turn TLS on.
    `grpc=True` serves gRPC too, at `grpc_url`. `grpc=None` leaves that to the flags.
    """

    def __init__(
        self,
        repository,
        *flags,
        command="serve",
        ready=True,
        env=None,
        folder=None,
        launcher=(),
        tls=None,
        grpc=False,
        limit_s=LIMIT_S,
    ):
        self._limit_s = limit_s
        self._grpc = grpc
        self.tls = tls
        self._scratch = tempfile.TemporaryDirectory(prefix="shoal-test-")
        self._await_ready = ready
        self._listens = command != "scheduler"
        self._notifies = "NOTIFY_SOCKET" in (env or {})
        self._seen = set()
        self.runtime_dir = Path(folder or Path(self._scratch.name, "run"))
        self.log_path = Path(self._scratch.name, "log")
        argv = [*launcher, *SHOAL, command, f"--http-address={HOST}"]
        if folder is not False:
            argv.append(f"--runtime-dir={self.runtime_dir}")
        if grpc is not None:
            argv.append("--grpc-port=0" if grpc else "--allow-grpc=false")
        argv += ["--http-port=0", "--metrics-port=0", "--frontends=1", *map(str, flags)]
        if repository is not None:
            argv.append(f"--model-repository={repository}")
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, "ORT_DISABLE_TELEMETRY": "1", **(env or {})},
                process_group=0,  # As a shell would, so that a test can press Ctrl-C.
            )
        self.pid = self.process.pid

    def __enter__(self):
        try:
            if self._listens:
                self.port = int(self.wait_for_log(rf"(?m)^HTTP +https?://{HOST}:(\d+)")[1])
                self.metrics_port = int(self.wait_for_log(r"(?m)^metrics +\S+:(\d+)")[1])
            if self._listens and self._grpc:
                self.grpc_port = int(self.wait_for_log(rf"(?m)^gRPC +{HOST}:(\d+)")[1])
            if self._listens and self._await_ready:
                wait_for(self.ready, "readiness", self._limit_s)
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        """Stop the server, kill any process that it left, and print the end of its log.

        For a server that may never get as far as serving, use `with closing(Server(...))`.
        """
        self.descendants()
        try:
            if self.process.poll() is None:
                self.process.send_signal(signal.SIGINT)
                with suppress(subprocess.TimeoutExpired):
                    self.process.wait(2)
        finally:
            self.process.kill()
            self.process.wait()
            for process in self._seen:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            print(self.log[-20_000:])  # Shown if the test failed.
            self._scratch.cleanup()

    @property
    def url(self):
        """The HTTP address without a scheme, as tritonclient takes it."""
        return f"{HOST}:{self.port}"

    @property
    def grpc_url(self):
        return f"{HOST}:{self.grpc_port}"

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def wait_for_log(self, pattern):
        def found():
            running = self.process.poll() is None
            match = re.search(pattern, self.log)
            assert match or running, f"the server exited:\n{self.log}"
            return match

        return wait_for(found, f"{pattern!r} in the log", self._limit_s)

    def request(self, method, path, body=None, headers=None, port=None):
        if isinstance(body, dict | list):
            body = json.dumps(body).encode()
        connection = http.client.HTTPConnection(HOST, port or self.port, timeout=LIMIT_S)
        if self.tls and port is None:
            connection = http.client.HTTPSConnection(
                HOST, self.port, timeout=LIMIT_S, context=self.tls
            )
        with closing(connection):
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def get(self, path):
        return self.request("GET", path)

    def post(self, path, body=None, headers=None):
        return self.request("POST", path, body, headers)

    def infer(self, model, *inputs, **fields):
        """Send an inference request. `model` may also be `NAME/versions/N`."""
        return self.post(f"/v2/models/{model}/infer", {"inputs": list(inputs), **fields})

    def ready(self, model=None):
        return self.get(f"/v2/models/{model}/ready" if model else "/v2/health/ready").status == 200

    def statistics(self, model):
        return self.get(f"/v2/models/{model}/stats").json["model_stats"][-1]

    def metrics(self):
        """Scrape the metrics.

        Return each series' value, by its name and labels as they are written.
        """
        text = self.request("GET", "/metrics", port=self.metrics_port).body.decode()
        samples = (line.rsplit(" ", 1) for line in text.splitlines() if line[0] != "#")
        return {series: float(value) for series, value in samples}

    def command(self, name, *flags):
        """Run `shoal NAME` against this server."""
        argv = [*SHOAL, name, f"--runtime-dir={self.runtime_dir}", *flags]
        return subprocess.run(argv, capture_output=True, text=True, timeout=LIMIT_S)

    def descendants(self):
        """Return the living processes below the main one, with any that an earlier call saw there.

        Calling this before a process is orphaned therefore lets `close` kill it.
        """
        with suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                self._seen.update(psutil.Process(self.pid).children(recursive=True))
        return [process for process in self._seen if alive(process)]

    def workers(self, model=""):
        """Return the worker processes, or only those whose instance's name begins with `model`."""
        return self._running("shoal.workers", is_child=True, name=model)

    def frontends(self):
        if "frontend" in self.process.args:
            supervised = not self._notifies  # Then the main process's child is the arbiter.
            arbiters = psutil.Process(self.pid).children() if supervised else []
            others = {*arbiters, *self.helpers()}
            return [one for one in self.descendants() if one not in others]
        return self._running("shoal.frontend", is_child=False)

    def helpers(self):
        """Return the frontends' codec helpers."""
        return self._running("shoal.frontend.offload", is_child=False)

    def shared_bytes(self):
        """Return the total size of the shared memory segments that the scheduler keeps open."""
        total = 0
        for link in Path(f"/proc/{self.pid}/fd").iterdir():
            with suppress(OSError):
                if str(link.readlink()).startswith("/dev/shm/"):
                    total += link.stat().st_size
        return total

    def _running(self, module, is_child, name=""):
        """Return the descendants that run this module and are, or are not, direct children."""
        found = []
        for process in self.descendants():
            with suppress(psutil.NoSuchProcess):  # It may exit at any moment.
                argv = process.cmdline()
                matches = module in argv and argv[-1].startswith(name)
                if matches and (process.ppid() == self.pid) == is_child:
                    found.append(process)
        return found

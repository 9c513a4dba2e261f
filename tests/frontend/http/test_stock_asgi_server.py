"""The application needs nothing of Shoal's own HTTP worker: uvicorn can serve it too."""

import http.client
import json
import socket
import subprocess
import sys
from contextlib import closing, contextmanager

from tests.frontend.sized import write_sized_models
from tests.support.server import HOST, LIMIT_S, Reply, Server, tensor, wait_for

_UVICORN = """
import socket, sys
import uvicorn
from shoal.config.server.settings import Settings
from shoal.frontend.http.app import Application

app = Application(Settings(runtime_dir=sys.argv[1], allow_grpc=False, allow_metrics=False))
config = uvicorn.Config(app, lifespan="on", ws="none")
uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[2]))])
"""


@contextmanager
def uvicorn_for(scheduler, log_path):
    """Yields the port of a uvicorn process that serves the application."""
    with socket.create_server((HOST, 0)) as listener, log_path.open("wb") as log:
        port, descriptor = listener.getsockname()[1], listener.fileno()
        argv = [sys.executable, "-P", "-c", _UVICORN, scheduler.runtime_dir, str(descriptor)]
        process = subprocess.Popen(argv, stdout=log, stderr=log, pass_fds=[descriptor])
    try:
        yield port
        process.terminate()
        process.wait(LIMIT_S)
    finally:
        process.kill()
        process.wait()
        print(log_path.read_text())  # Shown if the test failed.


def request(port, method, path, document=None):
    with closing(http.client.HTTPConnection(HOST, port, timeout=LIMIT_S)) as connection:
        connection.request(method, path, document and json.dumps(document))
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())


def test_uvicorn_serves_a_health_check_an_inference_and_a_stream(tmp_path):
    models, log_path = write_sized_models(tmp_path / "models"), tmp_path / "uvicorn.log"
    with Server(models, command="scheduler") as scheduler, uvicorn_for(scheduler, log_path) as port:
        wait_for(lambda: request(port, "GET", "/v2/health/ready").status == 200, "readiness")

        inputs = [tensor("size", "INT32", [1], [3])]
        reply = request(port, "POST", "/v2/models/whole/infer", {"inputs": inputs})
        assert reply.outputs == {"y": ["aaa"]}

        reply = request(port, "POST", "/v2/models/stream/generate_stream", {"size": 2})
        assert reply.headers.get_content_type() == "text/event-stream"
        events = [event.removeprefix(b"data: ") for event in reply.body.split(b"\n\n")[:-1]]
        assert [json.loads(event)["y"] for event in events] == ["aa"] * 3
    log = log_path.read_text()
    assert "Application shutdown complete" in log
    assert "Traceback" not in log

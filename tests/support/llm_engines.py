"""Language models whose engine is the fake one in fakes/engine.py, and ways to call them."""

import http.client
import json
import sys
from contextlib import closing, contextmanager
from pathlib import Path

from tests.support.configs import parameter
from tests.support.server import HOST, LIMIT_S, wait_for

FAKE = Path(__file__).parent / "fakes" / "engine.py"


class FakeEngines:
    """A repository of language models, and an environment in which every engine is the fake.

    Give a server its `repository` and its `env`.
    """

    def __init__(self, folder):
        self.folder = folder
        self.repository = folder / "models"
        self.environment = folder / "environment"
        self.env = {"FAKE_ENGINE_DIR": str(folder)}
        (self.environment / "bin").mkdir(parents=True)
        (self.environment / "bin/python").symlink_to(sys.executable)
        for program in ("vllm", "trtllm-serve", "transformers"):
            path = self.environment / "bin" / program
            path.write_text(f"#!{sys.executable}\n{FAKE.read_text()}")
            path.chmod(0o755)
        (folder / "journal").touch()

    def add(self, name, backend="vllm", config="", **options):
        config += parameter("EXECUTION_ENV_PATH", self.environment)
        files = {"config.json": "{}"} if backend == "transformers" else {}
        if not files:
            options.setdefault("model", f"org/{name}")
        files["model.json"] = json.dumps(options)
        return self.write(name, f'backend: "{backend}"\n{config}', files)

    def write(self, name, config, files):
        model = self.repository / name
        (model / "1").mkdir(parents=True, exist_ok=True)
        (model / "config.pbtxt").write_text(config)
        for filename, text in files.items():
            (model / "1" / filename).write_text(text)
        return model

    def noted(self, event, **fields):
        """Return the entries of the engines' journal that have this event and these fields."""
        lines = (self.folder / "journal").read_text().split("\n")[:-1]
        wanted = {"event": event, **fields}.items()
        return [entry for entry in map(json.loads, lines) if wanted <= entry.items()]

    def wait_for(self, event, **fields):
        return wait_for(lambda: self.noted(event, **fields), f"the engine to note {event}")[-1]

    def release(self, prompt):
        """Let a prompt that starts with "hold" or "queue" go on."""
        (self.folder / prompt).touch()


def generate(server, model, prompt, /, **fields):
    return server.post(f"/v2/models/{model}/generate", {"text_input": prompt, **fields})


@contextmanager
def open_request(server, model, prompt, route="generate_stream", **fields):
    """Send a request, and yield its connection. Leaving the block hangs up."""
    body = {"text_input": prompt, "stream": route == "generate_stream", **fields}
    with closing(http.client.HTTPConnection(HOST, server.port, timeout=LIMIT_S)) as connection:
        connection.request("POST", f"/v2/models/{model}/{route}", json.dumps(body))
        yield connection


def events(connection):
    """Yield the JSON of each server-sent event in the connection's response."""
    return (json.loads(line[5:]) for line in connection.getresponse() if line.strip())


def texts(stream):
    return [event.get("text_output", event) for event in stream]

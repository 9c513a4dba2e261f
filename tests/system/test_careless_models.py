"""Whatever a Python model forks or reuses, each client gets its own values and nobody else's."""

import json
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http as http

from shoal.workers.backends.python.pb_utils.copy_on_write import MIN_BYTES
from tests.support.server import Server, in_thread, wait_for
from tests.support.servers.action_models import EXPLICIT, Repository, load, unload

pytestmark = pytest.mark.slow

LARGE = MIN_BYTES // 4 + 25  # Elements.
SOURCE = (Path(__file__).parent / "models/careless.py").read_text()
CONFIG = """backend: "python" max_batch_size: 3
input { name: "x" data_type: TYPE_INT32 dims: -1 }
output [{ name: "y" data_type: TYPE_INT32 dims: -1 }, { name: "z" data_type: TYPE_INT32 dims: -1 }]
"""
THREES = "dynamic_batching { max_queue_delay_microseconds: 60000000 }"
CACHED = "response_cache { enable: true }"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = Repository(tmp_path_factory.mktemp("careless"))
    models = {"m": "", "echo": "", "fresh": "", "threes": THREES, "cached": CACHED}
    for model, more in models.items():
        repository.write(f"{model}/config.pbtxt", CONFIG + more)
        repository.write(
            f"{model}/1/model.py", SOURCE.replace("@CONTROL_DIR@", str(repository.control_dir))
        )
    flags = [f"--load-model={model}" for model in models if model != "fresh"]
    with Server(repository, EXPLICIT, "--cache-config=local,size=8000000", *flags) as server:
        server.control_dir = repository.control_dir
        yield server


def ask(server, model, value, size=1, *behaviour, request_id=""):
    """Send `size` copies of `value` with this behaviour, and return the distinct values in `y`."""
    x = http.InferInput("x", [1, size], "INT32")
    x.set_data_from_numpy(np.full((1, size), value, np.int32))
    parameters = {"behaviour": json.dumps(behaviour or ["echo"])}
    with http.InferenceServerClient(server.url) as client:
        result = client.infer(model, [x], request_id=request_id, parameters=parameters)
    return np.unique(result.as_numpy("y")).tolist()


@pytest.mark.parametrize(
    ("how", "size", "read_first"),
    [
        ("os", 1, False),
        ("native", 1, False),
        ("os", LARGE, False),
        ("os", LARGE, True),
        ("native", LARGE, False),
        ("native", LARGE, True),
        ("thread", LARGE, False),
        ("multiprocessing", LARGE, True),
    ],
)
def test_a_forked_child_sees_its_own_request_and_no_other(server, how, size, read_first):
    """Each case loads a fresh worker, because a worker that has forked makes plain copies."""
    name = f"{how}{size}{read_first}"
    assert load(server, "fresh").status == 200
    for value in (111, 222):
        behaviour = "fork", how, read_first
        assert ask(server, "fresh", value, size, *behaviour, request_id=f"{name}-{value}") == [7]
    for model in ("fresh", "echo"):
        assert ask(server, model, 999, size) == [999]
    (server.control_dir / f"{name}.gate").touch()
    for value in (111, 222):
        path = server.control_dir / f"{name}-{value}"
        wait_for(path.exists, "the child's report")
        seen = json.loads(path.read_text())
        assert (seen["x"], seen["y"], seen["mappings"]) == ([value], [7], 0)
        assert how == "native" or seen["descriptors"] == 0  # No Python runs in a native fork.
    unload(server, "fresh")


@pytest.mark.parametrize("how", ["os", "native"])
def test_a_forked_child_cannot_speak_for_its_worker_and_keeps_its_exit_status(server, how):
    assert ask(server, "m", 1, 1, "impersonate", how) == [42]
    assert ask(server, "m", 0, 1, "impersonate", how) == [0]
    assert ask(server, "m", 5) == [5]


@pytest.mark.parametrize("size", [1, LARGE])
@pytest.mark.parametrize("through", ["numpy", "dlpack"])
def test_a_response_has_the_values_of_the_moment_when_it_was_made(server, through, size):
    asked = [in_thread(ask, server, "threes", value, size, "reuse", through) for value in range(3)]
    assert [one.result() for one in asked] == [[0], [1], [2]]


@pytest.mark.parametrize("size", [1, LARGE])
def test_as_in_triton_a_request_to_another_model_has_the_values_of_its_exec(server, size):
    assert ask(server, "m", 1, size, "calls") == [201 + 201]


def test_a_large_response_that_is_kept_and_returned_again_stays_the_same(server):
    for first in (1, 4, 7):
        values = [1] * 3 if first == 1 else range(first, first + 3)
        asked = [in_thread(ask, server, "threes", value, LARGE, "repeat") for value in values]
        assert [one.result() for one in asked] == [[1]] * 3
        others = [in_thread(ask, server, "threes", 9, LARGE) for _ in range(3)]
        assert [one.result() for one in others] == [[9]] * 3


def test_a_large_output_can_be_cached(server):
    for value in (1, 2, 1, 2):
        assert ask(server, "cached", value, LARGE, "reuse", "numpy") == [value]
    assert server.statistics("cached")["inference_stats"]["cache_hit"]["count"] == 2

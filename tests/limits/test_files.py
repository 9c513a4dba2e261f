"""A repository's files at their largest, loaded beside a model that must go on serving."""

import pytest

from shoal.config.pbtxt import MAX_CONFIG_BYTES
from shoal.config.source import MAX_LABELS_BYTES
from tests.limits.capped import FULL_SIZE, MIB, capped_server, within
from tests.support.backends import write_model

pytestmark = pytest.mark.slow

CONFIG = """backend: "identity"
input { name: "INPUT0" data_type: TYPE_FP32 dims: -1 }
output { name: "OUTPUT0" data_type: TYPE_FP32 dims: -1 label_filename: "labels" }
"""


def crowded(size_bytes):
    """Parameters, and then spaces."""
    count = (size_bytes - len(CONFIG)) // (25 if FULL_SIZE else 250)
    entries = "".join(f'parameters{{key:"{index:05}"}}\n' for index in range(count))
    return (CONFIG + entries).ljust(size_bytes)


def labels(size_bytes):
    line = b"a" * (2 if FULL_SIZE else 200) + b"\n"
    return (line * (size_bytes // len(line))).ljust(size_bytes, b"a")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with capped_server(tmp_path_factory.mktemp("files")) as server:
        yield server


def load(server, memory_bytes, config, labels=b"a"):
    write_model(server.folder / "models/large", config, {"1/.keep": "", "labels": labels})
    with within(server, memory_bytes):
        reply = server.post("/v2/repository/models/large/load")
        assert server.ready("large") == (reply.status == 200)
    assert server.post("/v2/repository/models/large/unload").status == 200
    return reply


def test_a_configuration_may_be_as_large_as_its_limit(server):
    assert load(server, 200 * MIB, crowded(MAX_CONFIG_BYTES)).status == 200
    assert "1 MiB" in load(server, 0, crowded(MAX_CONFIG_BYTES + 1)).error


def test_labels_may_be_as_large_as_their_limit(server):
    memory_bytes = (80 if FULL_SIZE else 16) * MAX_LABELS_BYTES
    assert load(server, memory_bytes, CONFIG, labels(MAX_LABELS_BYTES)).status == 200
    assert "16 MiB" in load(server, MAX_LABELS_BYTES, CONFIG, labels(MAX_LABELS_BYTES + 1)).error

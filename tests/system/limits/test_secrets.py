"""The longest secret that restricts an API, and files that hold a longer one."""

import subprocess

import pytest

from shoal.config.server.restrictions import MAX_SECRET_BYTES
from tests.support.clients.grpc_calls import channel, outcome
from tests.support.server import HOST, LIMIT_S, SHOAL
from tests.system.limits.capped_server import CAPPED, capped_server, within

pytestmark = pytest.mark.slow

FLAGS = ("--http-restricted-api", "--grpc-restricted-protocol")
SECRET = "s" * MAX_SECRET_BYTES


def test_a_secret_may_be_as_long_as_its_limit(tmp_path):
    (path := tmp_path / "key").write_text(SECRET + "\n")
    flags = [f"{flag}=metadata:key@{path}" for flag in FLAGS]
    guesses = (SECRET, SECRET[:-1], SECRET + "s")
    with (
        capped_server(tmp_path, *flags) as server,
        within(server, 0),
        channel(server.grpc_url) as own,
    ):
        statuses = [server.request("GET", "/v2", None, {"key": one}).status for one in guesses]
        metadata = [[("triton-grpc-protocol-key", one)] for one in guesses]
        codes = [outcome(own, "ServerMetadata", metadata=one)[0] for one in metadata]
    assert statuses == [200, 403, 403]
    assert codes == ["OK", "UNAVAILABLE", "UNAVAILABLE"]


@pytest.mark.parametrize(
    ("flag", "size_bytes", "words"),
    [(FLAGS[0], 1 << 40, "1 MiB"), (FLAGS[1], MAX_SECRET_BYTES + 1, f"{MAX_SECRET_BYTES} bytes")],
)
def test_a_longer_secret_stops_the_start(tmp_path, flag, size_bytes, words):
    with (path := tmp_path / "key").open("w") as file:
        file.write(SECRET + "s")
        file.truncate(size_bytes)  # The rest takes no room.
    (tmp_path / "models").mkdir()
    argv = [*CAPPED, *SHOAL, "serve", f"--model-repository={tmp_path / 'models'}"]
    argv += [f"--runtime-dir={tmp_path / 'run'}", f"--http-address={HOST}"]
    argv += ["--http-port=0", "--grpc-port=0", "--metrics-port=0", f"{flag}=metadata:key@{path}"]
    ended = subprocess.run(argv, capture_output=True, text=True, timeout=LIMIT_S)
    assert ended.returncode > 0
    assert words in ended.stderr
    assert SECRET[:100] not in ended.stdout + ended.stderr

"""Sends the same bytes to a real server of each worker class, and compares their replies."""

import re
import socket
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.fuzz import streams
from tests.fuzz.mutation import mutants
from tests.support.server import HOST
from tests.support.servers.frontend_models import WORKERS, serving

# It completes any body or line that is unfinished, and is then refused: so nothing has to wait.
_ENDING = bytes(2 * streams.MAX_BODY_BYTES) + b"\r\n\r\n\0\r\n\r\n"
# After this one, a server waits for the rest of the body.
_TOO_LARGE = re.compile(rb'HTTP/1\.. (413|501) .*connection: close.*\r\n\r\n{"error":.*}$', re.S)


@contextmanager
def both_servers(folder):
    limit = f"--http-max-input-size={streams.MAX_BODY_BYTES}"
    with ExitStack() as stack:
        yield [stack.enter_context(serving(folder / one, one, ["echo"], limit)) for one in WORKERS]


def answers(server, data):
    """The status and body of each reply, but for a refusal that ends the connection."""
    written = b""
    with socket.create_connection((HOST, server.port), timeout=20) as client:
        client.sendall(data + _ENDING)
        with suppress(ConnectionResetError):
            while not _TOO_LARGE.search(written) and (more := client.recv(1 << 16)):
                written += more
    replies = streams.replies_in(written)
    assert replies, f"{server.worker} closes without a word on {data!r}"
    assert all(status != 500 for status, _, _ in replies), f"{server.worker}: 500 on {data!r}"
    assert not any(last for _, last, _ in replies[:-1]), f"{server.worker} goes on after {data!r}"
    return [(status, body) for status, last, body in replies if status < 400 or not last]


def compare(servers, data):
    """One may refuse, and close, where the other goes on. Returns whether neither does."""
    tuned, built_in = (answers(server, data) for server in servers)
    shared = min(len(tuned), len(built_in))
    assert tuned[:shared] == built_in[:shared], f"{tuned} and {built_in} answer {data!r}"
    return tuned == built_in


def compare_for(seconds):
    print("== workers", flush=True)
    with tempfile.TemporaryDirectory() as folder, both_servers(Path(folder)) as servers:
        deadline_s, outcomes = time.monotonic() + seconds, []
        for data in mutants(streams.SEEDS, streams.WORDS, time.time_ns()):
            outcomes.append(compare(servers, data))
            if time.monotonic() > deadline_s:
                break
    print(f"{len(outcomes)} streams; on {outcomes.count(False)}, one class stopped sooner")

"""Sends damaged pipelines of requests to a real server, and checks what it writes back."""

import socket
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tests.fuzz import streams
from tests.fuzz.mutation import mutants
from tests.support.server import HOST
from tests.support.servers.frontend_models import serving

# These bytes complete any unfinished body or line and are then refused, so the server always closes
# the connection without waiting for a timeout.
_ENDING = bytes(2 * streams.MAX_BODY_BYTES) + b"\r\n\r\n\0\r\n\r\n"


def echo_server(folder):
    return serving(folder, ["echo"], f"--http-max-input-size={streams.MAX_BODY_BYTES}")


def answers(server, data):
    """Send `data` on a new connection, and check the rules that hold for any input.

    Returns the status and body of each reply, except for a refusal that ends the connection.
    """
    written = b""
    with socket.create_connection((HOST, server.port), timeout=20) as client:
        client.sendall(data + _ENDING)
        with suppress(ConnectionResetError):
            while more := client.recv(1 << 16):
                written += more
    replies = streams.replies_in(written)
    assert replies, f"the server closes without a reply on {data!r}"
    assert all(status != 500 for status, _, _ in replies), f"the server answers 500 to {data!r}"
    assert not any(last for _, last, _ in replies[:-1]), f"a reply follows a close on {data!r}"
    return [(status, body) for status, last, body in replies if status < 400 or not last]


def fuzz_for(seconds):
    print("== live_server", flush=True)
    with tempfile.TemporaryDirectory() as folder, echo_server(Path(folder)) as server:
        deadline_s, sent = time.monotonic() + seconds, 0
        for data in mutants(streams.SEEDS, streams.WORDS, time.time_ns()):
            answers(server, data)
            sent += 1
            if time.monotonic() > deadline_s:
                break
    print(f"{sent} streams")

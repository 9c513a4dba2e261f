"""Sends damaged HTTP pipelines and gRPC frames to a real server, and checks what it writes back."""

import select
import socket
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tests.fuzz import grpc_streams, streams
from tests.fuzz.mutation import mutants
from tests.support.server import HOST
from tests.support.servers.frontend_models import serving

# These bytes complete any unfinished body or line and are then refused, so the server always closes
# the connection without waiting for a timeout.
_ENDING = bytes(2 * streams.MAX_BODY_BYTES) + b"\r\n\r\n\0\r\n\r\n"


def echo_server(folder):
    return serving(folder, ["echo"], f"--http-max-input-size={streams.MAX_BODY_BYTES}", grpc=True)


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


def send_frames(server, data):
    """Send `data` to the gRPC port, which must close when asked. `serving` checks its log."""
    with socket.create_connection((HOST, server.grpc_port), timeout=20) as client:
        client.sendall(data)
        # The end of the input cancels the calls, so most are given the time to run.
        while select.select([client], [], [], 0.005)[0] and _receive(client):
            pass
        with suppress(OSError):  # The server has reset the connection.
            client.shutdown(socket.SHUT_WR)
        while _receive(client):
            pass


def _receive(client):
    with suppress(ConnectionResetError):
        return client.recv(1 << 16)


def fuzz_for(seconds):
    print("== live_server", flush=True)
    with tempfile.TemporaryDirectory() as folder, echo_server(Path(folder)) as server:
        deadline_s, sent = time.monotonic() + seconds, 0
        frames = mutants(grpc_streams.SEEDS, grpc_streams.WORDS, time.time_ns())
        for data in mutants(streams.SEEDS, streams.WORDS, time.time_ns()):
            answers(server, data)
            send_frames(server, next(frames))
            sent += 1
            if time.monotonic() > deadline_s:
                break
    print(f"{sent} streams to each port")

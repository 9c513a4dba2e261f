"""HTTP to an engine. Each request has a connection of its own, and closing that cancels it.

This uses `http.client`, which ignores any proxy that the environment names.
"""

import http.client
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Final

import msgspec

from shoal.errors import Code, ShoalError

Json = dict[str, Any]

LOOPBACK: Final = "127.0.0.1"
CONNECT_LIMIT_S: Final = 30.0
MAX_EVENT_BYTES: Final = 16 << 20
_MAX_ERROR_BYTES: Final = 4096
_MAX_SOCKET_PATH_BYTES: Final = 107


class EngineAddress(msgspec.Struct, frozen=True):
    """Where an engine listens."""

    path: str  # A Unix socket, in a folder that only the server's user can enter.
    key: str  # A random API key, which is sent with every request.
    # Set for an engine that can only be given a TCP port. The worker keeps this socket bound, so
    # that the port stays reserved, and nobody listens on it.
    placeholder: socket.socket | None = None

    @property
    def port(self) -> int:
        return self.placeholder.getsockname()[1] if self.placeholder else 0


def private_socket(folder: Path) -> EngineAddress:
    path = str(folder / "socket")
    if len(os.fsencode(path)) > _MAX_SOCKET_PATH_BYTES:
        # The path is too long for a socket. This alias lasts as long as the worker does.
        path = f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_PATH)}/socket"
    return EngineAddress(path, secrets.token_hex(32))


def private_socket_behind_port(folder: Path) -> EngineAddress:
    """Return an address for an engine that has no flag for a Unix socket.

    The engine is told a TCP port. In its process, `shoal_private_port` turns the binding of that
    port into a binding of the Unix socket, so other users still cannot connect.
    """
    placeholder = socket.socket(socket.AF_INET)
    placeholder.bind((LOOPBACK, 0))
    return msgspec.structs.replace(private_socket(folder), placeholder=placeholder)


def health(address: EngineAddress, limit_s: float) -> int | None:
    """Return the HTTP status of the engine's health check, or None if it does not answer."""
    with (
        suppress(OSError, http.client.HTTPException),
        closing(EngineConnection(address)) as connection,
    ):
        return connection.send("GET", "/health", None, limit_s).status
    return None


class EngineConnection:
    """A connection for one HTTP request, which another thread can interrupt."""

    def __init__(self, address: EngineAddress) -> None:
        self._address = address
        self._socket = socket.socket(socket.AF_UNIX)
        self._response: http.client.HTTPResponse | None = None

    def send(
        self, method: str, route: str, body: bytes | None, limit_s: float | None
    ) -> http.client.HTTPResponse:
        """Send the request, and return the response once its headers have arrived."""
        address = self._address
        self._socket.settimeout(limit_s or CONNECT_LIMIT_S)
        self._socket.connect(address.path)
        self._socket.settimeout(limit_s)
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {address.key}"}
        connection = http.client.HTTPConnection(LOOPBACK)
        connection.sock = self._socket
        connection.request(method, route, body, headers)
        # Not `getresponse`, which may close the socket that `interrupt` needs.
        self._response = http.client.HTTPResponse(self._socket, method=method)
        self._response.begin()
        return self._response

    def events(self, route: str, body: Json) -> Iterator[Json]:
        """Post `body`, and yield each server-sent event. A reply that is not streamed is one event.

        There is no timeout here. The scheduler limits the wait, by cancelling the request.
        """
        try:
            response = self.send("POST", route, msgspec.json.encode(body), None)
            if response.status != 200:
                raise _engine_error(response.status, response.read(_MAX_ERROR_BYTES))
            for data in _streamed(response) if body["stream"] else [response.read(MAX_EVENT_BYTES)]:
                event = msgspec.json.decode(data, type=Json)
                if "error" in event or event.get("object") == "error":
                    raise _engine_error(500, data[:_MAX_ERROR_BYTES])
                yield event
        except (OSError, http.client.HTTPException, msgspec.DecodeError) as error:
            raise ShoalError(f"the engine's reply broke off: {error}", Code.INTERNAL) from None

    def interrupt(self) -> None:
        """Make a blocked read return. This may be called from any thread."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self._response is not None:
            self._response.close()
        self._socket.close()


def _streamed(response: http.client.HTTPResponse) -> Iterator[bytes]:
    while line := response.readline(MAX_EVENT_BYTES):
        if not line.startswith(b"data:"):
            continue
        if (data := line[5:].strip()) == b"[DONE]":
            return
        yield data


def _engine_error(status: int, body: bytes) -> ShoalError:
    """Turn an engine's error reply into a `ShoalError`.

    The engines nest the message differently.
    """
    text: Any = body.decode(errors="replace")
    with suppress(msgspec.DecodeError):
        text = msgspec.json.decode(body)
    for key in ("error", "detail", "message"):
        if isinstance(text, dict):
            status = text["code"] if isinstance(text.get("code"), int) else status
            text = text.get(key, text)
    if status in (400, 404, 413, 422):
        return ShoalError(f"the engine refused the request: {text}", Code.INVALID_ARG)
    code = Code.UNAVAILABLE if status in (429, 503) else Code.INTERNAL
    return ShoalError(f"the engine failed: {text}", code)

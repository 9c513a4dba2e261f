"""HTTP to an engine. Each request has a connection of its own, and closing that cancels it.

`http.client` goes straight to its address, whatever proxies the environment names.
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

LOOPBACK: Final = "127.0.0.1"
CONNECT_LIMIT_S: Final = 30.0
MAX_EVENT_BYTES: Final = 16 << 20
_MAX_ERROR_BYTES: Final = 4096
_MAX_SOCKET_PATH_BYTES: Final = 107


class Address(msgspec.Struct, frozen=True):
    path: str  # Of a Unix socket, in a folder that only the server's user can enter.
    key: str
    # For an engine that takes only a TCP port: one that the worker holds and nobody listens on.
    # `shoal_private_port` turns the engine's binding of it into a binding of `path`.
    placeholder: socket.socket | None = None

    @property
    def port(self) -> int:
        return self.placeholder.getsockname()[1] if self.placeholder else 0


def private_socket(folder: Path) -> Address:
    path = str(folder / "socket")
    if len(os.fsencode(path)) > _MAX_SOCKET_PATH_BYTES:
        # A short name for the same folder, which lasts as long as this worker does.
        path = f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_PATH)}/socket"
    return Address(path, secrets.token_hex(32))


def private_socket_behind_port(folder: Path) -> Address:
    placeholder = socket.socket(socket.AF_INET)
    placeholder.bind((LOOPBACK, 0))
    return msgspec.structs.replace(private_socket(folder), placeholder=placeholder)


def health(address: Address, limit_s: float) -> int | None:
    """The status of the engine's own check, if it answers."""
    with suppress(OSError, http.client.HTTPException), closing(Connection(address)) as connection:
        return connection.ask("GET", "/health", None, limit_s).status
    return None


class Connection:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._socket = socket.socket(socket.AF_UNIX)
        self._response: http.client.HTTPResponse | None = None

    def ask(
        self, method: str, route: str, body: bytes | None, limit_s: float | None
    ) -> http.client.HTTPResponse:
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

    def events(self, route: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """A reply that is not streamed is one event.

        The scheduler limits the wait for each, by cancelling the request.
        """
        try:
            response = self.ask("POST", route, msgspec.json.encode(body), None)
            if response.status != 200:
                raise _refusal(response.status, response.read(_MAX_ERROR_BYTES))
            for data in _streamed(response) if body["stream"] else [response.read(MAX_EVENT_BYTES)]:
                event = msgspec.json.decode(data, type=dict[str, Any])
                if "error" in event or event.get("object") == "error":
                    raise _refusal(500, data[:_MAX_ERROR_BYTES])
                yield event
        except (OSError, http.client.HTTPException, msgspec.DecodeError) as error:
            raise ShoalError(f"the engine's reply broke off: {error}", Code.INTERNAL) from None

    def interrupt(self) -> None:
        """From any thread."""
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


def _refusal(status: int, body: bytes) -> ShoalError:
    """Each engine has its own shape for an error, and some have two."""
    said: Any = body.decode(errors="replace")
    with suppress(msgspec.DecodeError):
        said = msgspec.json.decode(body)
    for key in ("error", "detail", "message"):
        if isinstance(said, dict):
            status = said["code"] if isinstance(said.get("code"), int) else status
            said = said.get(key, said)
    if status in (400, 404, 413, 422):
        return ShoalError(f"the engine refused the request: {said}", Code.INVALID_ARG)
    code = Code.UNAVAILABLE if status in (429, 503) else Code.INTERNAL
    return ShoalError(f"the engine failed: {said}", code)

"""What every route has in common."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Final, TypeVar

import falcon
import msgspec
import orjson
from falcon.asgi import Request, Response
from msgspec import Struct

from shoal.errors import ShoalError
from shoal.frontend.inference.codec.compression import decompress, is_compressed
from shoal.frontend.inference.codec.document import parse_json
from shoal.frontend.management.changes import Client
from shoal.frontend.statuses import JSON

EXCHANGE: Final = "shoal.exchange"  # Keys of the ASGI scope.
SENT_HEADERS: Final = "shoal.sent_headers"
NAMED_MODEL: Final = "shoal.model"  # In the scope, once a route has found one in the body.

_Form = TypeVar("_Form")


class Exchange(Struct):
    """A request that has arrived in full."""

    body: bytes
    headers: list[tuple[bytes, bytes]]  # In the client's letter case, if the worker keeps it.
    hang_up: Callable[[], Awaitable[Any]]  # Returns when the client has gone.


class Resource:
    async def on_options(self, request: Request, response: Response, **fields: str) -> None:
        """Falcon would answer 200, which a health check by OPTIONS would take for readiness."""
        allowed = [name for name in ("GET", "POST") if hasattr(self, f"on_{name.lower()}")]
        raise falcon.HTTPMethodNotAllowed(allowed)


def exchange_of(request: Request) -> Exchange:
    exchange: Exchange = request.scope[EXCHANGE]
    return exchange


def client_of(request: Request) -> Client:
    return Client.at(request.scope.get("client"), exchange_of(request).headers)


async def read_body(request: Request, limit_bytes: int) -> bytes:
    """Take the body, decompressed. The exchange lets go of it, so a queued request holds none."""
    exchange = exchange_of(request)
    body, exchange.body = exchange.body, b""
    if is_compressed(request.get_header("Content-Encoding")):
        return await asyncio.to_thread(decompress, body, limit_bytes)
    return body


def read_document(body: bytes, form: type[_Form]) -> _Form:
    """The JSON of any request but inference.

    A blank body is an empty object. So are `null` and `[]`, which Go and PHP write for one.
    """
    document = parse_json(body) if body.strip(b"\0 \t\r\n") else None
    try:
        return msgspec.convert({} if document in (None, []) else document, form)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ShoalError(f"the request is malformed: {error}") from None


def answer_json(response: Response, document: object) -> None:
    response.content_type = JSON
    response.data = orjson.dumps(document)

"""What the routes share: the received request, and reading and writing JSON."""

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
from shoal.frontend.management.audit import CallOrigin
from shoal.frontend.statuses import JSON

# Shoal adds these keys to the ASGI scope.
RECEIVED: Final = "shoal.received"  # The request, as a `ReceivedRequest`.
SENT_HEADERS: Final = "shoal.sent_headers"  # The headers in their original letter case.
NAMED_MODEL: Final = "shoal.model"  # Set by a route that finds the model's name in the body.

_Form = TypeVar("_Form")


class ReceivedRequest(Struct):
    """A request whose body has arrived in full."""

    body: bytes
    headers: list[tuple[bytes, bytes]]  # In the client's letter case, if the server preserves it.
    disconnected: Callable[[], Awaitable[Any]]  # Returns when the client has gone.


class BaseResource:
    """The base of every Falcon resource."""

    async def on_options(self, request: Request, response: Response, **fields: str) -> None:
        """Refuse OPTIONS.

        Falcon would answer 200, which a health check would take for readiness.
        """
        allowed = [name for name in ("GET", "POST") if hasattr(self, f"on_{name.lower()}")]
        raise falcon.HTTPMethodNotAllowed(allowed)


def received_of(request: Request) -> ReceivedRequest:
    received: ReceivedRequest = request.scope[RECEIVED]
    return received


def origin_of(request: Request) -> CallOrigin:
    return CallOrigin.at(request.scope.get("client"), received_of(request).headers)


async def read_body(request: Request, limit_bytes: int) -> bytes:
    """Return the body, decompressed. Call it only once for a request.

    The `ReceivedRequest` gives up its reference, so that a queued request keeps no copy.
    """
    received = received_of(request)
    body, received.body = received.body, b""
    if is_compressed(request.get_header("Content-Encoding")):
        return await asyncio.to_thread(decompress, body, limit_bytes)
    return body


def read_document(body: bytes, form: type[_Form]) -> _Form:
    """Parse the JSON body of a management request into `form`.

    A blank body counts as an empty object. So do `null` and `[]`, which is how Go and PHP write an
    empty map.
    """
    document = parse_json(body) if body.strip(b"\0 \t\r\n") else None
    try:
        return msgspec.convert({} if document in (None, []) else document, form)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ShoalError(f"the request is malformed: {error}") from None


def answer_json(response: Response, document: object) -> None:
    response.content_type = JSON
    response.data = orjson.dumps(document)

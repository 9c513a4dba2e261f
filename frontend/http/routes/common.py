"""What the routes share: the received request, and reading and writing JSON."""

from collections.abc import Awaitable, Callable
from typing import Any, Final

import falcon
import orjson
from falcon.asgi import Request, Response
from msgspec import Struct

from shoal.frontend.inference.bodies import RequestBody
from shoal.frontend.inference.codec.compression import is_compressed
from shoal.frontend.inference.costs import MAX_INLINE_TEXT_BYTES
from shoal.frontend.inference.offloader import Offloader
from shoal.frontend.inference.uploads import Upload
from shoal.frontend.management.audit import CallOrigin
from shoal.frontend.statuses import JSON, HttpError

# Shoal adds these keys to the ASGI scope.
RECEIVED: Final = "shoal.received"  # The request, as a `ReceivedRequest`.
SENT_HEADERS: Final = "shoal.sent_headers"  # The headers in their original letter case.
NAMED_MODEL: Final = "shoal.model"  # Set by a route that finds the model's name in the body.
# Shoal's worker puts this key in a `receive` event in place of "body", to save a copy.
UPLOAD: Final = "shoal.upload"


class ReceivedRequest(Struct):
    """A request whose body has arrived in full."""

    body: bytes | memoryview | Upload
    headers: list[tuple[bytes, bytes]]  # In the client's letter case, if the server preserves it.
    disconnected: Callable[[], Awaitable[Any]]  # Returns when the client has gone.
    offloader: Offloader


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


def open_body(request: Request, limit_bytes: int) -> RequestBody:
    """Return the body, to be entered at once with `async with`. Call it only once for a request.

    The `ReceivedRequest` gives up its reference, so that a queued request keeps no copy.
    """
    received = received_of(request)
    compressed = is_compressed(request.get_header("Content-Encoding"))
    body, received.body = received.body, b""
    return RequestBody(received.offloader, body, compressed, limit_bytes)


async def read_body(request: Request, limit_bytes: int) -> bytes:
    """Return the decompressed body of a management call that has only a few settings to carry."""
    async with open_body(request, limit_bytes) as body:
        if body.text_cost.needs_helper:
            limit = f"{MAX_INLINE_TEXT_BYTES} bytes, which is the limit for this route"
            raise HttpError(413, f"the request's body is larger than {limit}")
        return await body.read_inline()


def answer_json(response: Response, document: object) -> None:
    response.content_type = JSON
    response.data = orjson.dumps(document)

"""Turns one connection's bytes into whole requests."""

from collections.abc import Callable
from typing import Final

import httptools
from msgspec import Struct

from shoal.errors import ShoalError
from shoal.frontend.inference.uploads import (
    MAX_HEAD_BYTES,
    MAX_HEADERS,
    Upload,
    Uploads,
    check_codings,
    check_head,
    head_too_large,
)
from shoal.frontend.scheduler_client.link import Link
from shoal.frontend.statuses import HttpError

JSON_LENGTH_FIELD: Final = b"inference-header-content-length"

# Every connection reads into this: llhttp has copied what it needs before the next read.
_SCRATCH: Final = memoryview(bytearray(64 << 10))


class HttpRequest(Struct, gc=False):
    method: bytes
    target: bytes
    headers: list[tuple[bytes, bytes]]  # As sent.
    fields: dict[bytes, bytes]  # By lower-case name.
    keep_alive: bool
    old_version: bool  # HTTP/1.0
    body: bytes | Upload = b""
    refusal: ShoalError | None = None  # From the access check.

    def close(self) -> None:
        if isinstance(self.body, Upload):
            self.body.close()
        self.body = b""


class RequestReader:
    """`received` raises `ShoalError` for a request that it refuses, and must not be called again.

    The `on_` methods are llhttp's callbacks.
    """

    def __init__(
        self, uploads: Uploads, link: Link, deliver: Callable[[HttpRequest], None]
    ) -> None:
        self.partial = False  # Whether some of a request has arrived.
        self.wants_continue = False
        self._uploads = uploads
        self._link = link
        self._deliver = deliver
        self._target: list[bytes] = []
        self._parts: list[bytes] = []  # Of the body, from the present read.
        self.on_url = self._target.append  # A built-in is quicker to call than a method.
        self.on_body = self._parts.append
        self._parser = httptools.HttpRequestParser(self)
        self._headers: list[tuple[bytes, bytes]] = []
        self._request: HttpRequest | None = None  # From its head's end to its body's.
        self._chunks = bytearray()  # Of a chunked body, from earlier reads.
        self._upload: Upload | None = None
        self._unbroken_bytes = 0  # No fewer than have come since a head or some body last ended.
        self._progressed = False

    @property
    def unfinished(self) -> HttpRequest | None:
        """The request whose head has arrived, and whose body has not."""
        return self._request

    @property
    def target(self) -> bytes:
        """That of the request which is arriving, as far as it has come."""
        return b"".join(self._target) if self._request is None else self._request.target

    def buffer(self) -> memoryview:
        upload = self._upload
        return _SCRATCH if upload is None else upload.view[upload.filled_bytes :]

    def received(self, size_bytes: int) -> None:
        if self._upload is not None:
            if self._upload.fill(size_bytes):
                self._finish_upload()
            return
        self.partial = True
        self._progressed = False
        self._unbroken_bytes += size_bytes
        data: bytes | memoryview = _SCRATCH[:size_bytes]
        while data:
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + bytes(data[upgrade.args[0] :])
            except httptools.HttpParserCallbackError as error:
                raise error.__context__ or error from None
            except httptools.HttpParserError as error:
                raise ShoalError(f"the request is not valid HTTP: {error}") from None
        if self._target:  # The next request has begun.
            self.partial = True
        if self._progressed or self._parts:
            self._unbroken_bytes = size_bytes
        elif self._unbroken_bytes > MAX_HEAD_BYTES + 2 * len(_SCRATCH):
            raise head_too_large()
        elif self._request is None and not self._target:  # A blank line begins no request.
            self.partial = bool(bytes(data).strip(b"\r\n"))
        if self._request is not None:
            self._await_body(self._request)

    def spill(self) -> None:
        if self._upload is not None:
            self._upload.spill()

    def close(self) -> None:
        if self._upload is not None:
            self._upload.close()
        self._parts.clear()
        self._take_chunks()
        self._upload = self._request = None
        self.partial = self.wants_continue = False

    def dispose(self) -> None:
        """Break the cycles through llhttp, so that a closed connection is freed at once."""
        self.close()
        del self._parser, self._deliver

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._request is None:  # Trailers are dropped.
            self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        parser, target, headers = self._parser, b"".join(self._target), self._headers
        self._headers, self._progressed, self.partial = [], True, True
        if self._unbroken_bytes > MAX_HEAD_BYTES or len(headers) > MAX_HEADERS:
            check_head(target, headers)
        self._target.clear()
        fields = {}
        for name, value in headers:
            fields[name.lower()] = value
        keep_alive = parser.should_keep_alive()
        # If it is kept alive without asking, it can only be HTTP/1.1.
        usual = keep_alive and b"connection" not in fields and b"proxy-connection" not in fields
        old_version = not usual and parser.get_http_version() != "1.1"
        method = parser.get_method()
        self._request = HttpRequest(method, target, headers, fields, keep_alive, old_version)
        if old_version:
            _check_old_version(self._request, parser.get_http_version())
        if b"transfer-encoding" in fields:
            check_codings(headers)
        if b"expect" in fields and not old_version:
            self.wants_continue = fields[b"expect"].strip().lower() == b"100-continue"

    def on_message_complete(self) -> None:
        if not self._parser.should_upgrade():
            body = b"".join(self._parts)
            self._parts.clear()
            if self._chunks:
                body = self._take_chunks() + body
            self._uploads.check_size(len(body))
            self._progressed = True
            self._finish(body)

    def _decline_upgrade(self) -> bytes:
        """llhttp stops at an offer to change protocol. Return the same head without the offer."""
        request, self._request = self._request, None
        assert request is not None
        if request.method == b"CONNECT":
            raise HttpError(405, "CONNECT is not allowed")
        self._parser = httptools.HttpRequestParser(self)
        version = b"1.0" if request.old_version else b"1.1"
        lines = [b"%s %s HTTP/%s" % (request.method, request.target, version)]
        lines += [b"%s: %s" % pair for pair in request.headers if pair[0].lower() != b"upgrade"]
        return b"\r\n".join([*lines, b"", b""])

    def _await_body(self, request: HttpRequest) -> None:
        """Have the rest of a body of known length received where it belongs, past the parser."""
        arrived = b"".join(self._parts)
        self._parts.clear()
        length = request.fields.get(b"content-length")
        if length is None:
            self._uploads.check_size(len(self._chunks) + len(arrived))
            self._uploads.charge(len(arrived))
            self._chunks += arrived
            return
        size_bytes = int(length.strip().lstrip(b"0"))  # llhttp has checked it.
        self._uploads.check_size(size_bytes)
        tail_offset = request.fields.get(JSON_LENGTH_FIELD, b"")
        for_arena = tail_offset.isdigit() and len(tail_offset) < 20
        if for_arena and b"content-encoding" not in request.fields:
            upload = Upload(self._uploads, size_bytes, self._link.current, int(tail_offset))
        else:
            upload = Upload(self._uploads, size_bytes, None, 0)
        self._upload = upload
        upload.view[: len(arrived)] = arrived
        upload.fill(len(arrived))

    def _finish_upload(self) -> None:
        upload, self._upload = self._upload, None
        assert upload is not None
        self._parser = httptools.HttpRequestParser(self)  # The old one still expects the body.
        self._unbroken_bytes = 0
        self._finish(upload)

    def _take_chunks(self) -> bytes:
        chunks, self._chunks = bytes(self._chunks), bytearray()
        self._uploads.refund(len(chunks))
        return chunks

    def _finish(self, body: bytes | Upload) -> None:
        request, self._request = self._request, None
        assert request is not None
        request.body = body
        self.partial = self.wants_continue = False
        self._deliver(request)


def _check_old_version(request: HttpRequest, version: str) -> None:
    """llhttp allows more than a proxy would, which could see the request end somewhere else."""
    if version != "1.0":
        raise ShoalError(f"the request is not valid HTTP: its version is {version}; use HTTP/1.1")
    if b"transfer-encoding" in request.fields:
        raise ShoalError("the request is not valid HTTP: HTTP/1.0 has no Transfer-Encoding")
    placement_requests = b",".join(
        value for name, value in request.headers if name.lower() == b"connection"
    )
    if not placement_requests or b"close" in placement_requests.lower():
        request.keep_alive = False

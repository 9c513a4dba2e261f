"""Parses the bytes of one connection into complete requests, with llhttp (through `httptools`).

As in HTTP's specification, a request's *target* is its URL. Its *head* is all before the body.
"""

from collections.abc import Callable
from typing import Final
from urllib.parse import unquote_to_bytes

import httptools
from msgspec import Struct

from shoal.errors import ShoalError
from shoal.frontend.http.routes.guard import RouteGuard
from shoal.frontend.inference.costs import MAX_INLINE_TEXT_BYTES
from shoal.frontend.inference.uploads import (
    MAX_HEAD_BYTES,
    MAX_HEADERS,
    Upload,
    Uploads,
    check_codings,
    check_head,
    head_too_large,
)
from shoal.frontend.scheduler_client.link import SchedulerLink
from shoal.frontend.statuses import HttpError

JSON_LENGTH_FIELD: Final = b"inference-header-content-length"

# All connections share this receive buffer. That is safe because llhttp copies what it needs before
# the next read.
_SCRATCH: Final = memoryview(bytearray(64 << 10))


class HttpRequest(Struct, gc=False):
    """A parsed request. It must be closed, because its body may occupy shared memory."""

    method: bytes
    target: bytes
    headers: list[tuple[bytes, bytes]]  # In the order and letter case that they were sent in.
    fields: dict[bytes, bytes]  # The same headers by lower-case name. The last of a name wins.
    keep_alive: bool
    is_http_10: bool
    body: bytes | Upload = b""
    refusal: ShoalError | None = None  # Set if the request failed the access check.

    def close(self) -> None:
        if isinstance(self.body, Upload):
            self.body.close()
        self.body = b""


class RequestReader:
    """Gives out buffers to receive into, and passes each complete request to `deliver`.

    A request that arrives in one read is parsed entirely by llhttp. If a body of known length is
    still incomplete after a read, the rest bypasses the parser and is received straight into an
    `Upload`. The methods whose names begin with `on_` are llhttp's callbacks.
    """

    def __init__(
        self, uploads: Uploads, link: SchedulerLink, deliver: Callable[[HttpRequest], None]
    ) -> None:
        self.partial = False  # Whether a request has begun to arrive and is incomplete.
        self.wants_continue = False  # Whether the client is waiting for `100 Continue`.
        self._uploads = uploads
        self._link = link
        self._deliver = deliver
        self._target: list[bytes] = []
        self._parts: list[bytes] = []  # The pieces of the body that came in the current read.
        self.on_url = self._target.append  # A built-in method is faster to call than a Python one.
        self.on_body = self._parts.append
        self._parser = httptools.HttpRequestParser(self)
        self._headers: list[tuple[bytes, bytes]] = []
        # Set from the end of a head to the end of its body.
        self._request: HttpRequest | None = None
        self._chunks = bytearray()  # What earlier reads brought of a chunked body.
        self._upload: Upload | None = None
        # An upper bound on the bytes received since a head ended or some of a body arrived. It
        # stops a client from sending one endless line, which llhttp would allow.
        self._bytes_without_progress = 0
        self._progressed = False  # Whether the current read completed a head or a request.

    @property
    def unfinished(self) -> HttpRequest | None:
        """The request whose head has arrived and whose body has not, if there is one."""
        return self._request

    @property
    def target(self) -> bytes:
        """The URL of the request that is arriving, or as much of it as has come."""
        return b"".join(self._target) if self._request is None else self._request.target

    def buffer(self) -> memoryview:
        """Return where the next bytes from the socket must be written."""
        upload = self._upload
        return _SCRATCH if upload is None else upload.view[upload.filled_bytes :]

    def received(self, size_bytes: int) -> None:
        """Process this many new bytes in the buffer.

        Raises `ShoalError` to refuse a request. After that it must not be called again.
        """
        if self._upload is not None:
            if self._upload.fill(size_bytes):
                self._finish_upload()
            return
        self.partial = True
        self._progressed = False
        self._bytes_without_progress += size_bytes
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
            self._bytes_without_progress = size_bytes
        elif self._bytes_without_progress > MAX_HEAD_BYTES + 2 * len(_SCRATCH):
            raise head_too_large()
        elif self._request is None and not self._target:  # A blank line begins no request.
            self.partial = bool(bytes(data).strip(b"\r\n"))
        if self._request is not None:
            self._await_body(self._request)

    def spill(self) -> None:
        """Move an unfinished body out of shared memory."""
        if self._upload is not None:
            self._upload.spill()

    def close(self) -> None:
        """Discard the unfinished request, and refund its memory."""
        if self._upload is not None:
            self._upload.close()
        self._parts.clear()
        self._take_chunks()
        self._upload = self._request = None
        self.partial = self.wants_continue = False

    def dispose(self) -> None:
        """Close, and break the reference cycles through llhttp so that memory is freed at once."""
        self.close()
        del self._parser, self._deliver

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._request is None:  # Trailers are dropped.
            self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        parser, target, headers = self._parser, b"".join(self._target), self._headers
        self._headers, self._progressed, self.partial = [], True, True
        if self._bytes_without_progress > MAX_HEAD_BYTES or len(headers) > MAX_HEADERS:
            check_head(target, headers)
        self._target.clear()
        fields = {}
        for name, value in headers:
            fields[name.lower()] = value
        keep_alive = parser.should_keep_alive()
        # Only HTTP/1.1 keeps a connection alive by default, so the usual request needs no further
        # call to find its version.
        usual = keep_alive and b"connection" not in fields and b"proxy-connection" not in fields
        is_http_10 = not usual and parser.get_http_version() != "1.1"
        method = parser.get_method()
        self._request = HttpRequest(method, target, headers, fields, keep_alive, is_http_10)
        if is_http_10:
            _check_http_10(self._request, parser.get_http_version())
        if b"transfer-encoding" in fields:
            check_codings(headers)
        if b"expect" in fields and not is_http_10:
            self.wants_continue = fields[b"expect"].strip().lower() == b"100-continue"

    def on_message_complete(self) -> None:
        if not self._parser.should_upgrade():
            body = b"".join(self._parts)
            self._parts.clear()
            self._uploads.check_size(len(self._chunks) + len(body))
            self._progressed = True
            if self._chunks:
                chunks = self._take_chunks()
                chunks += body
                self._finish(self._uploads.keep(memoryview(chunks)))
            else:
                self._finish(body)

    def _decline_upgrade(self) -> bytes:
        """Return the current head without its Upgrade header, to be parsed again.

        llhttp stops parsing at an offer to change protocol, and Shoal accepts no such offer.
        """
        request, self._request = self._request, None
        assert request is not None
        if request.method == b"CONNECT":
            raise HttpError(405, "CONNECT is not allowed")
        self._parser = httptools.HttpRequestParser(self)
        version = b"1.0" if request.is_http_10 else b"1.1"
        lines = [b"%s %s HTTP/%s" % (request.method, request.target, version)]
        lines += [b"%s: %s" % pair for pair in request.headers if pair[0].lower() != b"upgrade"]
        return b"\r\n".join([*lines, b"", b""])

    def _await_body(self, request: HttpRequest) -> None:
        """Prepare for the rest of a body that did not all arrive in this read."""
        arrived = b"".join(self._parts)
        self._parts.clear()
        length = request.fields.get(b"content-length")
        if length is None:
            self._uploads.check_size(len(self._chunks) + len(arrived))
            self._uploads.charge(len(arrived))
            self._chunks += arrived
            return
        size_bytes = int(length.strip().lstrip(b"0"))  # llhttp has checked that this is a number.
        self._uploads.check_size(size_bytes)
        # Shared memory is worth it for uncompressed binary tensors, and for JSON that a helper will
        # read there.
        is_large = size_bytes > MAX_INLINE_TEXT_BYTES
        tail_offset = request.fields.get(JSON_LENGTH_FIELD, b"0" if is_large else b"")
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
        self._parser = httptools.HttpRequestParser(self)  # The old parser still expects the body.
        self._bytes_without_progress = 0
        self._finish(upload)

    def _take_chunks(self) -> bytearray:
        chunks, self._chunks = self._chunks, bytearray()
        self._uploads.refund(len(chunks))
        return chunks

    def _finish(self, body: bytes | Upload) -> None:
        request, self._request = self._request, None
        assert request is not None
        request.body = body
        self.partial = self.wants_continue = False
        self._deliver(request)


class GuardedReader(RequestReader):
    """A reader that checks access when a head is complete, and keeps no refused request's body.

    This is a subclass so that a server without restrictions spends nothing on them.
    """

    def __init__(
        self,
        uploads: Uploads,
        link: SchedulerLink,
        deliver: Callable[[HttpRequest], None],
        guard: RouteGuard,
    ) -> None:
        super().__init__(uploads, link, deliver)
        self._guard = guard

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        request = self._request
        assert request is not None
        try:
            self._guard.admit(split_target(request.target)[0], request.headers)
        except ShoalError as error:
            # The traceback would form a reference cycle through the request. That would never be
            # freed, because the garbage collector does not track an `HttpRequest`.
            error.__traceback__ = error.__context__ = None
            request.refusal = error

    def on_message_complete(self) -> None:
        if self._request is not None and self._request.refusal is not None:
            self._parts.clear()
        super().on_message_complete()

    def _await_body(self, request: HttpRequest) -> None:
        """If the request was refused, end the connection instead of receiving more of its body."""
        if (refusal := request.refusal) is not None:
            request.refusal = None
            raise refusal
        super()._await_body(request)


def split_target(target: bytes) -> tuple[str, bytes, bytes]:
    """Split a request's URL into its decoded path, its path as it was sent, and its query."""
    try:
        # A request's URL cannot have a fragment, so "#" stays in the path. Dropping what follows it
        # would serve a different path from the one that a proxy checked.
        url = httptools.parse_url(target.replace(b"#", b"%23"))
    except httptools.HttpParserInvalidURLError:
        raise ShoalError("the request's target is not a valid URL") from None
    path = url.path or b"/"
    return unquote_to_bytes(path).decode(errors="replace"), path, url.query or b""


def path_of(target: bytes) -> str:
    """Return the decoded path of a request's URL, or "" if the URL is malformed."""
    try:
        return split_target(target)[0]
    except ShoalError:
        return ""


def _check_http_10(request: HttpRequest, version: str) -> None:
    """Apply HTTP/1.0's rules to a request that is not HTTP/1.1.

    llhttp is more lenient than a proxy would be, and the two must agree on where a request ends.
    """
    if version != "1.0":
        raise ShoalError(f"the request is not valid HTTP: its version is {version}; use HTTP/1.1")
    if b"transfer-encoding" in request.fields:
        raise ShoalError("the request is not valid HTTP: HTTP/1.0 has no Transfer-Encoding")
    options = b",".join(value for name, value in request.headers if name.lower() == b"connection")
    if not options or b"close" in options.lower():
        request.keep_alive = False

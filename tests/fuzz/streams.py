"""What clients send on one HTTP connection, and a parser of what the server writes back."""

import gzip
import re

from tests.support.clients.raw_http import (
    ECHO,
    JSON_LENGTH,
    LIVE,
    chunked,
    head,
    integers,
    post,
    post_binary,
)

MAX_BODY_BYTES = 600

_OFFER = ("Connection: Upgrade", "Upgrade: h2c")
_REQUESTS = [
    post(ECHO, integers(1)),
    post_binary(ECHO, "UINT8", b"ab\r\n", parameters={"binary_data_output": True}),
    chunked(ECHO, [integers(2)[:9], integers(2)[9:]], trailer=b"Digest: 1\r\n"),
    post(ECHO, integers(3), *_OFFER),
    chunked(ECHO, [integers(4)], *_OFFER),
    post(ECHO, integers(5), "Expect: 100-continue", "Empty:"),
    post(ECHO, integers(6), "Connection: keep-alive", version="1.0"),
    post(ECHO, integers(7), "Connection: close"),
    post(ECHO, gzip.compress(integers(8), mtime=0), "Content-Encoding: gzip"),
    post("/v2/models/echo/generate_stream", b'{"INT32":9}'),
    post("/none?a=%41", LIVE),
    head("/v2/models/echo", method="HEAD"),
]
SEEDS = [*(one + LIVE for one in _REQUESTS), b"".join(_REQUESTS[:3]), LIVE * 18]
WORDS = [
    *(b"\r\n", b"\r\n\r\n", b"\n", b"\r", b" ", b"\t", b"\0", b"0\r\n\r\n", b";a=b", b",", b":"),
    *(b"HTTP/1.0", b"HTTP/2.0", b"HEAD", b"CONNECT", b"OPTIONS *", b"http://h", b"%ff", b"#"),
    *(b"close", b"chunked", b"gzip, ", b"identity, ", b"0", b"9" * 20, b"+", b"-"),
    *(b"\r\nContent-Length: %d" % size_bytes for size_bytes in (0, 5, 601)),
    *(b"\r\nTransfer-Encoding: chunked", b"\r\nTransfer-Encoding:", b"\r\nConnection: close"),
    *(b"\r\n%s: %d" % (JSON_LENGTH.encode(), size_bytes) for size_bytes in (0, 5, 999)),
    *(b"\r\nUpgrade: websocket", b"\r\nConnection: upgrade", b"\r\nExpect: 100-continue"),
]

_HEAD = re.compile(rb"HTTP/1\.[01] (\d{3}) [^\r\n]*\r\n((?:[\w-]+: [^\r\n]*\r\n)*)\r\n")


def replies_in(written):
    """Each as its status, whether it says that it is the last, and its body. Omits any 100."""
    replies = []
    while written:
        head = _HEAD.match(written)
        assert head, written[:200]
        fields, written, body = head[2].lower(), written[head.end() :], b""
        if head[1] == b"100":
            continue
        if _HEAD.match(written) or not written:  # It answers HEAD, or is empty.
            pass
        elif b"transfer-encoding: chunked" in fields:
            body, written = _dechunk(written)
        else:
            length = re.search(rb"(?m)^content-length: (\d+)", fields)
            size_bytes = int(length[1]) if length else len(written)
            assert size_bytes <= len(written)
            body, written = written[:size_bytes], written[size_bytes:]
        replies.append((int(head[1]), b"connection: close" in fields, body))
    return replies


def _dechunk(written):
    body, size_bytes = b"", None
    while size_bytes != 0:
        line, written = written.split(b"\r\n", 1)
        size_bytes = int(line, 16)
        assert written[size_bytes : size_bytes + 2] == b"\r\n"
        body, written = body + written[:size_bytes], written[size_bytes + 2 :]
    return body, written

"""HTTP requests as exact bytes, and a client that sends whatever bytes it is given."""

import http.client
import json
import socket
from contextlib import suppress

from tests.support.server import HOST, Reply, tensor

ECHO = "/v2/models/echo/infer"
JSON_LENGTH = "Inference-Header-Content-Length"
LIVE = b"GET /v2/health/live HTTP/1.1\r\nHost: test\r\n\r\n"


def head(path, *fields, method="POST", version="1.1"):
    """Return a request's line and headers, with the blank line that ends them."""
    lines = [f"{method} {path} HTTP/{version}", "Host: test", *fields, "", ""]
    return "\r\n".join(lines).encode("latin-1")


def post(path, body, *fields, version="1.1"):
    return head(path, f"Content-Length: {len(body)}", *fields, version=version) + body


def chunked(path, chunks, *fields, trailer=b""):
    framed = b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks)
    return head(path, "Transfer-Encoding: chunked", *fields) + framed + b"0\r\n" + trailer + b"\r\n"


def integers(*values):
    """Return a JSON body that gives these INT32 values to the model `echo`."""
    return json.dumps({"inputs": [tensor("INT32", "INT32", [len(values)], values)]}).encode()


def binary_input(name, datatype, shape, size_bytes):
    parameters = {"binary_data_size": size_bytes}
    return {"name": name, "datatype": datatype, "shape": shape, "parameters": parameters}


def post_binary(path, name, tail, **fields):
    """Return a request whose one input is the UINT8 tensor `tail`, in binary form."""
    inputs = [binary_input(name, "UINT8", [len(tail)], len(tail))]
    text = json.dumps({"inputs": inputs, **fields}).encode()
    return post(path, text + tail, f"{JSON_LENGTH}: {len(text)}")


class Client:
    """One connection to a server, which begins by sending the bytes `first`."""

    def __init__(self, server, first=b""):
        self.socket = socket.create_connection((HOST, server.port), timeout=20)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls := getattr(server, "tls", None):
            self.socket = tls.wrap_socket(self.socket, server_hostname=HOST)
        self._file = self.socket.makefile("rb")
        self.send(first)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def send(self, data):
        self.socket.sendall(data)

    def peek(self):
        """Return the start of the next reply, without consuming it."""
        return self._file.peek()

    def reply(self, has_body=True):
        line = self._file.readline()
        assert line.startswith(b"HTTP/1."), line
        headers = http.client.parse_headers(self._file)
        size_bytes = int(headers.get("Content-Length", 0)) if has_body else 0
        return Reply(int(line.split()[1]), headers, self._file.read(size_bytes))

    def rest(self):
        """Return all that arrives until the server closes the connection."""
        with suppress(ConnectionResetError):
            return self._file.read()
        return b""

    def close(self):
        self._file.close()
        self.socket.close()


def exchange(server, request):
    """Send one request on a new connection, and return its reply."""
    with Client(server, request) as client:
        return client.reply()

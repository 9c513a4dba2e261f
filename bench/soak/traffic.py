"""The kinds of traffic. To add one, write a function and give it a weight in `KINDS`.

A kind makes one exchange on the connection. It returns if the answer is right, raises `SoakError`
if it is wrong, and raises `RefusedError` or a connection's own error if there is none.
"""

import json
import math
import select
import zlib
from collections.abc import Callable
from http.client import HTTPConnection, HTTPResponse
from random import Random

import numpy as np
from subject import SoakError

MODELS = ("batched", "single")
MAX_JSON_BYTES = 200_000
PIECE_BYTES = 4096  # As the model `cutter` cuts them.
MAX_BINARY_BYTES = 12 << 20  # Past the size at which a tensor gets a segment of its own.

_JSON_LENGTH = "Inference-Header-Content-Length"
_DTYPES = {"UINT8": np.uint8, "UINT32": np.uint32}


class RefusedError(Exception):
    """The server answered with an error of its own."""


def json_tensor(connection: HTTPConnection, random: Random) -> None:
    data = _payload(random, MAX_JSON_BYTES)
    body = json.dumps({"inputs": [_describe(data) | {"data": data.tolist()}]})
    connection.request("POST", _path(random), body.encode())
    _check(connection, data)


def binary_tensor(connection: HTTPConnection, random: Random) -> None:
    data = _payload(random, MAX_BINARY_BYTES)
    connection.request("POST", _path(random), *_binary_request(data))
    _check(connection, data)


def hang_up(connection: HTTPConnection, random: Random) -> None:
    """Leave in mid-upload, while the request waits or runs, or with its reply unread."""
    body, headers = _binary_request(_payload(random, MAX_BINARY_BYTES))
    headers["Content-Length"] = str(len(body))
    sent = body[: random.randrange(len(body))] if random.random() < 0.3 else body
    connection.request("POST", _path(random), sent, headers)
    select.select([connection.sock], [], [], random.choice((0, 0.001, 0.02)))
    connection.close()


def pipeline(connection: HTTPConnection, random: Random) -> None:
    """An ensemble that streams pieces of the data to a model that calls another."""
    data = _payload(random, MAX_JSON_BYTES)
    body = json.dumps({"data": data.tolist()}).encode()
    connection.request("POST", "/v2/models/pipeline/generate_stream", body)
    if random.random() < 0.2:
        select.select([connection.sock], [], [], 0.02)
        connection.close()
        return
    _, body = _read_body(connection)
    events = [json.loads(event.removeprefix(b"data:")) for event in body.split(b"\n\n")[:-1]]
    error = events.pop()["error"] if events and "error" in events[-1] else ""
    pieces = [data[start : start + PIECE_BYTES] for start in range(0, data.size, PIECE_BYTES)]
    expected = [[zlib.crc32(piece), 0] for piece in pieces]
    if [event["checks"] for event in events] != (expected[: len(events)] if error else expected):
        raise SoakError(f"{data.size} bytes to the pipeline: the stream is wrong")
    if error:
        raise RefusedError(error)


KINDS: dict[Callable[[HTTPConnection, Random], None], int] = {
    json_tensor: 4,
    binary_tensor: 5,
    hang_up: 1,
    pipeline: 2,
}


def _payload(random: Random, most_bytes: int) -> np.ndarray:
    """Random bytes, with every order of magnitude as likely as any other."""
    size_bytes = int(math.exp(random.uniform(0, math.log(most_bytes))))
    generator = np.random.default_rng(random.getrandbits(64))
    return np.frombuffer(generator.bytes(size_bytes), np.uint8)


def _path(random: Random) -> str:
    return f"/v2/models/{random.choice(MODELS)}/infer"


def _describe(data: np.ndarray) -> dict[str, object]:
    return {"name": "data", "datatype": "UINT8", "shape": [1, data.size]}


def _binary_request(data: np.ndarray) -> tuple[bytes, dict[str, str]]:
    tensor = _describe(data) | {"parameters": {"binary_data_size": data.size}}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    return head + data.tobytes(), {_JSON_LENGTH: str(len(head))}


def _check(connection: HTTPConnection, data: np.ndarray) -> None:
    version, outputs = _read_reply(connection)
    subject = f"{data.size} bytes to version {version}"
    checksum, damage = outputs["checks"].ravel()
    if checksum != zlib.crc32(data):
        raise SoakError(f"{subject}: the model read other bytes than were sent")
    if damage:
        raise SoakError(f"{subject}: an input that the model kept has changed")
    if not np.array_equal(outputs["sum"], [data + np.uint8(version % 256)]):
        raise SoakError(f"{subject}: the answer is wrong")


def _read_body(connection: HTTPConnection) -> tuple[HTTPResponse, bytes]:
    response = connection.getresponse()
    body = response.read()
    if response.status != 200:
        error = RefusedError if response.status >= 500 else SoakError
        raise error(f"{response.status} {body[:300].decode(errors='replace')}")
    return response, body


def _read_reply(connection: HTTPConnection) -> tuple[int, dict[str, np.ndarray]]:
    response, body = _read_body(connection)
    offset = int(response.headers.get(_JSON_LENGTH, len(body)))
    document = json.loads(body[:offset])
    outputs = {}
    for output in document["outputs"]:
        dtype = _DTYPES[output["datatype"]]
        if "data" in output:
            array = np.array(output["data"], dtype)
        else:
            array = np.frombuffer(body, dtype, math.prod(output["shape"]), offset)
            offset += output["parameters"]["binary_data_size"]
        outputs[output["name"]] = array.reshape(output["shape"])
    return int(document["model_version"]), outputs

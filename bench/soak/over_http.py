"""The kinds of HTTP traffic. To add one, write a method and give it a weight in `KINDS`.

A kind returns if the answer is right, raises `SoakError` if it is wrong, and raises `RefusedError`
or a connection's own error if there is none.
"""

import json
import math
import select
import zlib
from http.client import HTTPConnection, HTTPResponse
from random import Random
from typing import ClassVar

import numpy as np

from bench.server import HOST
from bench.soak import answers
from bench.soak.answers import LARGE_BYTES, SMALL_BYTES, Answer, Question, RefusedError
from bench.soak.releases.oracle import Oracle
from bench.soak.subject import PATIENCE_S, SoakError, Subject

_JSON_LENGTH = "Inference-Header-Content-Length"
_WINDOW_BITS = {"gzip": 31, "deflate": 15}  # How zlib is told which format to use.


class HttpClient:
    PROTOCOL = "HTTP"
    KINDS: ClassVar = {
        "json": 4,
        "large_json": 1,
        "compressed": 1,
        "binary": 5,
        "cached": 2,
        "sequence": 1,
        "pipeline": 2,
        "hang_up": 1,
    }

    def __init__(self, server: Subject, oracle: Oracle, random: Random) -> None:
        self._connection = HTTPConnection(HOST, server.port, timeout=PATIENCE_S)
        self._oracle = oracle
        self._random = random

    def close(self) -> None:
        """The next request connects again."""
        self._connection.close()

    def json(self) -> None:
        question = answers.question(self._random, SMALL_BYTES)
        self._connection.request("POST", _path(question), _json_body(question))
        question.check(self._read_answer())

    def large_json(self) -> None:
        """A codec helper decodes the request and encodes the reply. The client may not wait."""
        question = answers.costly_question(self._random)
        self._connection.request("POST", _path(question), _json_body(question))
        if self._random.random() < 0.3:
            self._leave(self._random.choice((0, 0.005, 0.02, 0.1)))
        else:
            question.check(self._read_answer())

    def compressed(self) -> None:
        question = answers.compressible_question(self._random)
        if question.data.size < SMALL_BYTES and self._random.random() < 0.5:
            body, headers = _json_body(question), {}
        else:
            body, headers = _binary_request(question, {})
        encoding = self._random.choice(list(_WINDOW_BITS))
        headers |= {"Content-Encoding": encoding, "Accept-Encoding": encoding}
        body = zlib.compress(body, level=1, wbits=_WINDOW_BITS[encoding])
        self._connection.request("POST", _path(question), body, headers)
        question.check(self._read_answer())

    def binary(self) -> None:
        question = answers.question(self._random, LARGE_BYTES)
        question.check(self._ask(question, {}))

    def cached(self) -> None:
        question = answers.favourite_question(self._random)
        question.check(self._ask(question, {}))

    def marked(self) -> None:
        """It has clients of its own, and so no weight in `KINDS`."""
        self._oracle.ask_and_check(self._random, self._ask)

    def sequence(self) -> None:
        answers.run_sequence(self._random, self._ask)

    def pipeline(self) -> None:
        """An ensemble that streams pieces of the data to a model that calls another."""
        data = answers.payload(self._random, SMALL_BYTES)
        body = json.dumps({"data": data.tolist()}).encode()
        self._connection.request("POST", "/v2/models/pipeline/generate_stream", body)
        if self._random.random() < 0.2:
            self._leave(0.02)
            return
        _, body = self._read_body()
        events = [json.loads(event.removeprefix(b"data:")) for event in body.split(b"\n\n")[:-1]]
        error = events.pop()["error"] if events and "error" in events[-1] else ""
        answers.check_pieces(data, [event["checks"] for event in events], error)

    def hang_up(self) -> None:
        """Leave in mid-upload, while the request waits or runs, or with its reply unread."""
        random = self._random
        question = answers.question(random, LARGE_BYTES)
        body, headers = _binary_request(question, {})
        headers["Content-Length"] = str(len(body))
        sent = body[: random.randrange(len(body))] if random.random() < 0.3 else body
        self._connection.request("POST", _path(question), sent, headers)
        self._leave(random.choice((0, 0.001, 0.02)))

    def _leave(self, patience_s: float) -> None:
        select.select([self._connection.sock], [], [], patience_s)
        self.close()

    def _ask(self, question: Question, parameters: dict[str, int]) -> Answer:
        self._connection.request("POST", _path(question), *_binary_request(question, parameters))
        return self._read_answer()

    def _read_body(self) -> tuple[HTTPResponse, bytes]:
        response = self._connection.getresponse()
        body = response.read()
        if encoding := response.headers.get("Content-Encoding"):
            body = zlib.decompress(body, _WINDOW_BITS[encoding])
        if response.status != 200:
            error = RefusedError if response.status >= 500 else SoakError
            raise error(f"{response.status} {body[:300].decode(errors='replace')}")
        return response, body

    def _read_answer(self) -> Answer:
        response, body = self._read_body()
        offset = int(response.headers.get(_JSON_LENGTH, len(body)))
        document = json.loads(body[:offset])
        outputs = {}
        for output in document["outputs"]:
            dtype = answers.DTYPES[output["datatype"]]
            if "data" in output:
                array = np.array(output["data"], dtype)
            else:
                array = np.frombuffer(body, dtype, math.prod(output["shape"]), offset)
                offset += output["parameters"]["binary_data_size"]
            outputs[output["name"]] = array.reshape(output["shape"])
        return Answer(int(document["model_version"]), outputs)


def _path(question: Question) -> str:
    return f"/v2/models/{question.model}/infer"


def _describe(question: Question) -> dict[str, object]:
    return {"name": "data", "datatype": "UINT8", "shape": [1, question.data.size]}


def _json_body(question: Question) -> bytes:
    tensor = _describe(question) | {"data": question.data.tolist()}
    return json.dumps({"inputs": [tensor]}).encode()


def _binary_request(question: Question, parameters: dict[str, int]) -> tuple[bytes, dict[str, str]]:
    tensor = _describe(question) | {"parameters": {"binary_data_size": question.data.size}}
    document = {"inputs": [tensor], "parameters": {"binary_data_output": True, **parameters}}
    head = json.dumps(document).encode()
    return head + question.data.tobytes(), {_JSON_LENGTH: str(len(head))}

"""The yardstick's workloads: their models, their requests, and the replies that are right."""

import hashlib
import http.client
import json
import os
import shutil
import sys
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.server import BenchmarkError, Server

Floats = NDArray[np.float32]

HERE = Path(__file__).resolve().parent
HEADER_LENGTH = "Inference-Header-Content-Length"
MINILM_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "yardstick"
MINILM_URL = "https://huggingface.co/Xenova/all-MiniLM-L6-v2/resolve/main"
MINILM_SHA256 = {
    "onnx/model.onnx": "759c3cd2b7fe7e93933ad23c4c9181b7396442a2ed746ec7c1d46192c469c46e",
    "tokenizer.json": "da0e79933b9ed51798a3ae27893d3c5fa4a201126cef75586296df9b4d2c62a0",
}


@dataclass(frozen=True)
class Case:
    """A request, and a test of the output that comes back."""

    headers: dict[str, str]
    body: bytes
    is_right: Callable[[Floats], bool]


@dataclass(frozen=True)
class Workload:
    model: str
    connections: int
    make_cases: Callable[[], list[Case]]
    timed_cases: int = 1  # All cases are verified; this many take turns under load.
    needs_minilm: bool = False
    peer_model: str = ""  # What the first of two servers serves instead, for the same requests.


def tensor_case(x: Floats, expected: Floats, binary: bool, name: str = "x") -> Case:
    def is_right(y: Floats) -> bool:
        return y.shape == expected.shape and np.allclose(y, expected, rtol=1e-6, atol=1e-6)

    if binary:
        return Case(*binary_request({name: x}), is_right)
    tensor = {"name": name, "datatype": "FP32", "shape": x.shape, "data": x.ravel().tolist()}
    body = json.dumps({"inputs": [tensor]}).encode()
    return Case({"Content-Type": "application/json"}, body, is_right)


def binary_request(arrays: dict[str, NDArray[Any]]) -> tuple[dict[str, str], bytes]:
    """Its headers and its body."""
    inputs = [
        {
            "name": name,
            "datatype": {"float32": "FP32", "int64": "INT64"}[x.dtype.name],
            "shape": x.shape,
            "parameters": {"binary_data_size": x.nbytes},
        }
        for name, x in arrays.items()
    ]
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    headers = {"Content-Type": "application/octet-stream", HEADER_LENGTH: str(len(head))}
    return headers, head + b"".join(x.tobytes() for x in arrays.values())


def tiny_cases(ensemble: bool = False) -> list[Case]:
    inputs = np.random.default_rng(0).random((32, 1, 16), np.float32)
    return [tensor_case(x, (-(x + 1) if ensemble else x) * 2, binary=False) for x in inputs]


def image_cases(binary: bool, ensemble: bool = False) -> list[Case]:
    cases = []
    for x in np.random.default_rng(0).random((4, 1, 3, 224, 224), np.float32):
        sample = x.reshape(1, -1)[:, :150_000:150]
        cases.append(tensor_case(x, (-(sample + 1) if ensemble else sample) * 2, binary))
    return cases


def text_cases() -> list[Case]:
    def is_right(reference: list[float], y: Floats) -> bool:
        return y.shape == (1, 384) and np.allclose(y[0, ::48], reference, atol=2e-4)

    cases = []
    for sentence in json.loads((HERE / "sentences.json").read_bytes()):
        tensor = {"name": "text", "datatype": "BYTES", "shape": [1, 1], "data": [sentence["text"]]}
        body = json.dumps({"inputs": [tensor]}).encode()
        check = partial(is_right, sentence["every_48th"])
        cases.append(Case({"Content-Type": "application/json"}, body, check))
    return cases


WORKLOADS = {
    "tiny-1": Workload("tiny", 1, tiny_cases),
    "tiny-64": Workload("tiny", 64, tiny_cases),
    "image-binary": Workload("image", 8, partial(image_cases, binary=True)),
    "image-json": Workload("image", 4, partial(image_cases, binary=False)),
    "ensemble": Workload("ensemble", 64, partial(tiny_cases, ensemble=True)),
    "ensemble-image": Workload(
        "ensemble_image", 8, partial(image_cases, binary=True, ensemble=True)
    ),
    "text": Workload("text", 32, text_cases, timed_cases=16, needs_minilm=True),
    # The Triton that pip installs has no ONNX backend.
    "text-native": Workload(
        "text_native", 32, text_cases, timed_cases=16, needs_minilm=True, peer_model="text"
    ),
}


def download_minilm(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, sha256 in MINILM_SHA256.items():
        target = folder / Path(name).name
        if target.exists() and hashlib.sha256(target.read_bytes()).hexdigest() == sha256:
            continue
        print(f"downloading {name} to {folder}", file=sys.stderr)
        with urllib.request.urlopen(f"{MINILM_URL}/{name}", timeout=300) as reply:
            data = reply.read()
        if hashlib.sha256(data).hexdigest() != sha256:
            raise BenchmarkError(f"{name} is not the file that sentences.json was computed with")
        target.write_bytes(data)


def make_repository(folder: Path, cache: Path) -> Path:
    """A fresh copy of the models, with a link to the file that the ONNX backend serves."""
    repository = shutil.copytree(HERE / "models", folder / "models")
    version = repository / "text_native_encoder" / "1"
    version.mkdir()
    (version / "model.onnx").symlink_to(cache / "model.onnx")
    return repository


def decode_output(reply: http.client.HTTPResponse, body: bytes) -> Floats:
    length = int(reply.getheader(HEADER_LENGTH) or len(body))
    (output,) = json.loads(body[:length])["outputs"]
    if output["datatype"] != "FP32":
        raise ValueError(f"the output's datatype is {output['datatype']}")
    if "data" in output:
        return np.array(output["data"], np.float32).reshape(output["shape"])
    return np.frombuffer(body[length:], np.float32).reshape(output["shape"])


def verify(server: Server, path: str, cases: Sequence[Case]) -> None:
    """Send different requests at once, so that a batch split wrongly shows too."""
    try:
        with ThreadPoolExecutor(len(cases)) as pool:
            replies = list(pool.map(lambda case: server.call(path, case.body, case.headers), cases))
        for case, (reply, body) in zip(cases, replies, strict=True):
            if reply.status != 200 or not case.is_right(decode_output(reply, body)):
                raise BenchmarkError(f"wrong reply (status {reply.status}): {body[:300]!r}")
    except (OSError, http.client.HTTPException, KeyError, ValueError) as error:
        raise BenchmarkError(f"no usable reply: {error!r}") from error

"""Replays Triton's recorded behaviour against Shoal."""

import json
from argparse import Namespace
from pathlib import Path

import pytest

from tests.conformance.replay import Run
from tests.support.server import HOST, Server

HERE = Path(__file__).parent
CASES = [json.loads(line) for line in (HERE / "cases.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def options():
    flags = ["--model-control-mode=explicit", "--load-model=*"]
    flags += ["--cache-config=local,size=16777216", "--http-header-forward-pattern=^x-forward-.*"]
    flags += ["--allow-client-shm=true", "--allow-model-upload=true"]
    with Server(HERE / "models", *flags) as server:
        url, metrics_url = (f"http://{HOST}:{port}" for port in (server.port, server.metrics_port))
        yield Namespace(url=url, metrics_url=metrics_url, record=False, timeout=60)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_shoal_answers_as_triton_does(options, case):
    assert Run(options).scenario(case) == []

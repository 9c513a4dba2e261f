"""The embeddings example, run as its README says."""

import re
import subprocess
import sys

import pytest

from tests.support.paths import ROOT
from tests.support.server import Server

EXAMPLE = ROOT / "examples" / "embeddings"


def run(script, *arguments):
    command = [sys.executable, EXAMPLE / script, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.download
@pytest.mark.timeout(600)
def test_concurrent_clients_get_what_onnx_runtime_gives_and_batches_form(tmp_path):
    run("download.py", "--repository", tmp_path)
    with Server(tmp_path) as server:
        report = run("client.py", "--repository", tmp_path, "--url", server.url)
        statistics = server.statistics("minilm")

    assert float(re.search(r"run directly: (\S+)", report)[1]) < 1e-4
    assert re.search(r"The cat sat on the mat\.\s+A kitten is resting on a rug\.", report)
    assert statistics["inference_count"] == 128
    assert statistics["execution_count"] < 128
    assert f"128 sentences in {statistics['execution_count']} runs" in report

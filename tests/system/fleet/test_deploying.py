"""Runs the commands of the page on deploying, in one shell, and compares what they print."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.paths import ROOT

PAGE = ROOT / "docs/deploying.md"
END = "-- exited with "

pytestmark = pytest.mark.fleet


def steps():
    """Return each command of the page, and the lines that the page shows after it."""
    blocks = re.findall(r"(?ms)^```console\n(.*?)^```", PAGE.read_text())
    parts = re.split(r"(?m)^\$ ", "".join(blocks))[1:]
    return [(command, shown) for command, *shown in map(str.splitlines, parts)]


def normalized(line):
    """Return the line without what differs from run to run: release ids, times and spacing."""
    return " ".join(re.sub(r"\b[0-9a-f]{12}\b|\S+T\S+Z", "*", line).split())


def test_every_command_does_what_the_page_shows(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    script = "exec 2>&1; trap 'kill $(jobs -p); wait' EXIT TERM\n"
    script += "".join(f'{command}\necho "{END}$?"\n' for command, _ in steps())
    settings = {
        "HTTP_ADDRESS": "127.0.0.1",
        "HTTP_PORT": port,
        "METRICS_PORT": "0",
        "GRPC_PORT": "0",
    }
    env = os.environ | {f"SHOAL_{name}": value for name, value in settings.items()}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    argv = ["timeout", "100", "bash", "-c", script.replace(":8000/", f":{port}/")]
    output = subprocess.run(argv, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True).stdout
    print(output, (tmp_path / "server.log").read_text())

    results = re.findall(rf"(?s)(.*?){END}(\d+)\n", output)
    assert len(results) == len(steps()) > 20
    for (command, shown), (printed, status) in zip(steps(), results, strict=True):
        assert int(status) == any(line.endswith("failed") for line in shown), command
        lines = iter(map(normalized, printed.splitlines()))
        assert all(normalized(line) in lines for line in shown), command  # In this order.

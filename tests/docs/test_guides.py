"""Follows each guide in one shell against a real server, and compares what its commands print.

A `console` block holds commands, each followed by some of the lines that it prints. In those lines,
`...` stands for any text. A block that follows the words "Save this as `PATH`:" is a file.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.clients.agent import free_ports
from tests.support.paths import ROOT

END = "-- exited with "
DEBUGGER_INPUT = "p text\nq\nq\n"  # What "Debug a model" tells its reader to type into pdb.


def save_files(text, folder):
    for name, content in re.findall(r"(?s)Save\s+this\s+as\s+`(\S+)`:\s+```\w+\n(.*?)```", text):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


def steps_of(text):
    """Each command, and the lines that the guide shows after it."""
    blocks = re.findall(r"(?ms)^```console\n(.*?)^```", text)
    parts = re.split(r"(?m)^\$ ", "".join(blocks))[1:]
    return [(command, shown) for command, *shown in map(str.splitlines, parts)]


def run_in_one_shell(commands, folder, env):
    """Return what each command printed, and its exit status."""
    script = "exec 2>&1; trap 'kill $(jobs -p); wait' EXIT TERM\n"
    script += "".join(f'{command}\necho "{END}$?"\n' for command in commands)
    argv = ["timeout", "100", "bash", "-c", script]
    output = subprocess.run(
        argv, cwd=folder, env=env, input=DEBUGGER_INPUT, stdout=subprocess.PIPE, text=True
    ).stdout
    print(output, (folder / "server.log").read_text())
    return re.findall(rf"(?s)(.*?){END}(\d+)\n", output)


def normalise(line):
    """Remove what differs from run to run: release ids, times and the widths of columns."""
    return " ".join(re.sub(r"\b[0-9a-f]{12}\b|\d\S+T\S+Z", "*", line).split())


def matches(shown, printed):
    pattern = ".*".join(map(re.escape, normalise(shown).split("...")))
    return re.fullmatch(pattern, normalise(printed)) is not None


@pytest.mark.parametrize(
    ("pages", "least_steps"),
    [
        pytest.param("start/quick-start.md api/call-a-model.md", 7, marks=pytest.mark.slow),
        pytest.param("models/write-a-python-model.md", 6, marks=pytest.mark.slow),
        pytest.param("models/debug-a-model.md", 14, marks=pytest.mark.slow),
        pytest.param("operate/deploy-models.md", 21, marks=pytest.mark.fleet),  # It needs rsync.
    ],
)
def test_every_command_does_what_the_guide_shows(tmp_path, pages, least_steps):
    http_port, grpc_port = free_ports(2)
    text = "".join((ROOT / "docs" / page).read_text() for page in pages.split())
    text = text.replace(":8000", f":{http_port}").replace(":8001", f":{grpc_port}")
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "SHOAL_HTTP_ADDRESS": "127.0.0.1",
        "SHOAL_HTTP_PORT": str(http_port),
        "SHOAL_GRPC_PORT": str(grpc_port),
        "SHOAL_METRICS_PORT": "0",
    }
    save_files(text, tmp_path)
    steps = steps_of(text)

    results = run_in_one_shell([command for command, _ in steps], tmp_path, env)

    assert len(results) == len(steps) >= least_steps
    for (command, shown), (printed, status) in zip(steps, results, strict=True):
        should_fail = any(line.startswith("error:") or line.endswith("failed") for line in shown)
        assert int(status) == should_fail, command
        remaining = iter(printed.splitlines())  # Shared, so that the lines must come in order.
        for line in shown:
            assert any(matches(line, one) for one in remaining), (command, line)

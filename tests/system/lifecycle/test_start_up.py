"""What the flags do to a starting server, and what it says when it cannot start."""

import os
import re
import shutil
import socket
import subprocess
from contextlib import closing

import psutil
import pytest

from tests.support.server import HOST, LIMIT_S, SHOAL, Server, wait_for
from tests.support.servers.action_models import (
    EXPLICIT,
    Repository,
    ask,
    index,
    instances,
    on_initialize,
    option,
    send,
)

pytestmark = pytest.mark.slow

BROKEN = on_initialize("fail('no weights')")
MISSHAPEN = "np = type('np', (), {'array': lambda rows, kind, real=np.array: real(rows[0], kind)})"
LOOPBACK = f"--http-address={HOST}", "--http-port=0", "--metrics-port=0", "--grpc-port=0"


def refusal(tmp_path, *arguments):
    """Run a command that must fail without a traceback, and return the last line of its errors."""
    environment = os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)}
    result = subprocess.run(
        [*SHOAL, *arguments], capture_output=True, text=True, timeout=LIMIT_S, env=environment
    )
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def test_several_repositories_are_served_as_one(repository, tmp_path):
    other = Repository(tmp_path / "other").add("b").add("twice")
    flags = f"--model-repository={other}", EXPLICIT, "--load-model=a", "--load-model=b"
    with Server(repository.add("a").add("twice").add("unloaded"), *flags) as server:
        assert [ask(server, model).model for model in "ab"] == ["a", "b"]
        assert re.search(r"\n +a +1 +python +1 +loaded *\n +b +1 +python +1 +loaded", server.log)
        assert send(server, "unloaded").status == 404
        assert "2 repositories have" in server.post("/v2/repository/models/twice/load").error


def test_a_model_that_fails_to_load_ends_the_server(repository):
    with closing(Server(repository.add("good").add("bad", code=BROKEN))) as server:
        assert server.process.wait(LIMIT_S) == 1
        assert "ValueError: no weights" in server.log
        assert "--exit-on-error=false" in server.log
        assert "http://" not in server.log
        assert repository.journal("good", "finalize")


@pytest.mark.parametrize("strict", [True, False])
def test_without_exit_on_error_the_other_models_serve(repository, strict):
    flags = "--exit-on-error=false", f"--strict-readiness={strict}"
    with Server(repository.add("good").add("bad", code=BROKEN), *flags, ready=False) as server:
        assert ask(server, "good").model == "good"
        assert server.ready() is not strict
        assert index(server, "bad")["1"][0] == "UNAVAILABLE"
        repository.write_code("bad", "")
        assert server.command("reload").returncode == 0
        assert server.ready()


@pytest.mark.parametrize("service", ["http", "grpc", "metrics"])
def test_a_port_in_use_is_named(repository, tmp_path, service):
    with socket.create_server((HOST, 0)) as taken:
        port = taken.getsockname()[1]
        flags = f"--model-repository={repository}", *LOOPBACK, f"--{service}-port={port}"
        message = refusal(tmp_path, "serve", *flags)
    assert f"port {port}: Address already in use" in message
    assert f"--{service}-port" in message


@pytest.mark.parametrize("name", ["absent", "x" * 300], ids=["absent", "too long"])
def test_a_repository_that_is_not_a_folder_is_named(tmp_path, name):
    message = refusal(tmp_path, "serve", f"--model-repository={tmp_path / name}", *LOOPBACK)
    assert message == f"shoal: the model repository {tmp_path / name} is not a folder"


def test_a_budget_that_dev_shm_cannot_hold_is_refused(repository, tmp_path):
    budget = f"--shm-budget={2 * shutil.disk_usage('/dev/shm').total}"
    message = refusal(tmp_path, "serve", f"--model-repository={repository}", *LOOPBACK, budget)
    assert "/dev/shm has only" in message
    assert "--shm-size" in message


def test_a_small_budget_is_announced_and_kept(repository):
    with Server(repository.add("m"), f"--shm-budget={4 << 20}") as server:
        assert "more than 2.0 MiB of tensors will be refused" in server.log
        reply = send(server, "m", "echo " + "x" * (3 << 20))
        assert reply.status == 503
        assert "--shm-budget" in reply.error
        assert "Retry-After" in reply.headers
        assert ask(server, "m", "echo small").result == "small"


def test_a_misshapen_output_is_passed_on_with_one_warning(repository):
    with Server(repository.add("m", instances(2), MISSHAPEN)) as server:
        assert len({ask(server, "m").pid for _ in range(4)}) == 2
        assert send(server, "m").json["outputs"][0]["shape"] == [1]
        server.process.terminate()
        server.process.wait()
        assert server.log.count("output 'report' is BYTES [1], but the configuration") == 1


def test_strict_outputs_refuses_a_misshapen_output(repository):
    with Server(repository.add("m", code=MISSHAPEN), "--strict-outputs=true") as server:
        reply = send(server, "m")
        assert reply.status == 500
        assert "'report' is BYTES [1], but the configuration declares BYTES [1, 1]" in reply.error


def test_a_model_sees_its_own_modules_and_no_arguments(repository, tmp_path, monkeypatch):
    names = "config", "workers", "ipc", "falcon", "psutil"
    for name in names:
        repository.write(f"m/1/{name}.py", f"WORD = 'my {name}'")
    monkeypatch.chdir(tmp_path)
    code = f"import argparse, {', '.join(names)}; argparse.ArgumentParser().parse_args()\n"
    repository.add(
        "m",
        code=code + "REVISION = [config.WORD, workers.WORD, ipc.WORD, falcon.WORD, psutil.WORD]",
    )
    with Server("models") as server:
        assert ask(server, "m").revision == [f"my {name}" for name in names]


def test_the_log_file_has_the_stacks_and_no_line_that_a_client_forged(repository, tmp_path):
    log = tmp_path / "shoal.log"
    forgeries = [f"{end}E0101 00:00:00.000000 1 scheduler] forged" for end in "\n\r\x85\u2028"]
    repository.add("m", option("execution_timeout_ms", 500))
    with Server(repository, EXPLICIT, "--load-model=m", f"--log-file={log}") as server:
        forgery = "".join(forgeries) + "\x1b[2K"
        assert send(server, "m", f"raise {forgery}").status == 500
        assert send(server, "m", "segfault", id=forgery).status == 500
        assert send(server, "m", "hang").status == 500
        server.post("/v2/repository/models/m/load", {"parameters": {"config": forgery}})
        wait_for(lambda: " in hang" in log.read_text(), "the stack", limit_s=10)
    text = log.read_bytes().decode()
    assert " in segfault" in text
    assert "forged" in text
    assert "\x1b" not in text
    assert not [line for line in text.splitlines() if line.startswith("E0101 00:00:00.000000")]


@pytest.mark.parametrize("redirection", ["<&- >&- 2>&-", "| true"])
def test_the_server_needs_nobody_at_its_standard_streams(repository, tmp_path, redirection):
    repository.add("mod\u00e8le", code="print('loading', file=sys.stderr)")
    status = tmp_path / "status"
    launcher = ["sh", "-c", f'("$@"; echo $? > "$0") {redirection}', status]
    environment = {"PYTHONIOENCODING": "ascii"}
    with closing(Server(repository, launcher=launcher, env=environment)) as server:
        (worker,) = wait_for(lambda: repository.pids("mod\u00e8le"), "the model")
        scheduler = psutil.Process(worker).parent()
        server.descendants()
        server.port = min(scheduler.net_connections(), key=lambda one: one.fd).laddr.port
        wait_for(server.ready, "readiness")
        assert ask(server, "mod%C3%A8le", "echo heard").result == "heard"
        scheduler.terminate()
        server.process.wait(LIMIT_S)
        assert status.read_text() == "0\n"

"""Where a server's processes meet, and how the commands find it."""

import os
import subprocess
from pathlib import Path

import pytest

from shoal.config.errors import ShoalError
from shoal.ipc import runtime
from shoal.scheduler.shell.home import FolderInUseError, occupy
from tests.support.server import LIMIT_S, SHOAL, Server
from tests.system import probes

repository = probes.repository
SOMEBODY_ELSE = 12345
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")


@pytest.fixture
def session(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    return tmp_path


def shoal(*arguments):
    return subprocess.run([*SHOAL, *arguments], capture_output=True, text=True, timeout=LIMIT_S)


def test_commands_find_a_server_by_its_port(repository, session):
    with Server(repository, folder=False) as server:
        folder = session / "shoal" / str(server.port)
        assert folder.stat().st_mode & 0o777 == 0o700
        result = shoal("reload", f"--http-port={server.port}")
        assert (result.returncode, result.stdout) == (0, "there are no models to reload\n")

        result = shoal("drain")
        assert result.returncode == 1
        assert f"no server is running in {session}/shoal/8000" in result.stderr
        assert f"found: {folder}" in result.stderr
    assert not folder.exists()


def test_a_folder_holds_one_scheduler(tmp_path):
    with occupy(tmp_path / "run"):
        with pytest.raises(FolderInUseError), occupy(tmp_path / "run"):
            pass
        assert (tmp_path / "run" / runtime.CONTROL_SOCKET).is_socket()


def test_a_folder_that_others_can_write_to_is_refused(tmp_path):
    tmp_path.chmod(0o777)
    with pytest.raises(ShoalError, match="not private"), occupy(tmp_path):
        pass


@as_root
def test_not_even_root_uses_a_default_folder_that_another_user_prepared(session):
    folder = runtime.default_parent() / "8000"
    folder.mkdir(parents=True)
    os.chown(folder.parent, SOMEBODY_ELSE, -1)
    with pytest.raises(ShoalError, match="not private"), occupy(folder):
        pass
    with pytest.raises(ShoalError, match="not private"):
        runtime.connect(folder, runtime.CONTROL_SOCKET, 1)


def test_a_session_folder_that_is_gone_is_passed_over(session, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(session / "gone"))
    assert runtime.default_parent() == Path(f"/tmp/shoal-{os.geteuid()}")


@as_root
def test_the_session_folder_that_su_leaves_behind_is_passed_over(session):
    os.chown(session, SOMEBODY_ELSE, -1)
    assert runtime.default_parent() == Path("/tmp/shoal-0")

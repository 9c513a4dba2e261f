"""The runtime folder, which holds a server's sockets: its privacy, its repair, and finding it."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from shoal.errors import ShoalError
from shoal.ipc import runtime
from shoal.scheduler.shell.runtime_folder import FolderInUseError, claim_runtime_folder
from tests.support.server import LIMIT_S, SHOAL, Server, wait_for

SOMEBODY_ELSE = 12345
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")


@pytest.fixture
def session(tmp_path, monkeypatch):
    """Stands in for a login session's XDG_RUNTIME_DIR."""
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    return tmp_path


@contextmanager
def somebody_else():
    os.seteuid(SOMEBODY_ELSE)
    try:
        yield
    finally:
        os.seteuid(0)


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
    with claim_runtime_folder(tmp_path / "run"):
        with pytest.raises(FolderInUseError), claim_runtime_folder(tmp_path / "run"):
            pass
        assert (tmp_path / "run" / runtime.CONTROL_SOCKET).is_socket()


@pytest.mark.parametrize("lost", ["", runtime.CONTROL_SOCKET])
def test_what_is_lost_is_made_again_with_its_lock(tmp_path, lost):
    folder = tmp_path / "run"
    with claim_runtime_folder(folder) as home:
        assert not home.needs_repair()
        (os.unlink if lost else shutil.rmtree)(folder / lost)
        assert home.needs_repair()
        home.repair()
        assert not home.needs_repair()
        runtime.connect(folder, runtime.CONTROL_SOCKET, 1).close()
        with pytest.raises(FolderInUseError), claim_runtime_folder(folder):
            pass


def test_a_folder_that_another_server_has_taken_meanwhile_is_left_to_it(tmp_path):
    folder = tmp_path / "run"
    with claim_runtime_folder(folder) as home:
        shutil.rmtree(folder)
        with claim_runtime_folder(folder) as other:
            home.repair()
            assert (home.listeners, home.needs_repair(), other.needs_repair()) == ({}, True, False)
        home.repair()
        assert not home.needs_repair()


def test_a_server_moves_when_its_session_folder_goes_for_good_and_returns_after_a_login(
    tmp_path, monkeypatch
):
    session, lasting = tmp_path / "user" / "1000", tmp_path / "lasting"
    session.mkdir(parents=True)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(session))
    monkeypatch.setattr(runtime, "_tmp_parent", lambda: lasting)
    folder = runtime.default_parent() / "8000"
    with claim_runtime_folder(folder) as home:
        shutil.rmtree(session.parent)
        home.repair()
        assert (runtime.current_location(folder), home.needs_repair()) == (lasting / "8000", False)
        runtime.connect(lasting / "8000", runtime.FRONTEND_SOCKET, 1).close()
        session.mkdir(parents=True)
        assert home.needs_repair()
        home.repair()
        runtime.connect(folder, runtime.FRONTEND_SOCKET, 1).close()
        assert not (lasting / "8000").exists()


def test_a_folder_that_others_can_write_to_is_refused(tmp_path):
    tmp_path.chmod(0o777)
    with pytest.raises(ShoalError, match="not private"), claim_runtime_folder(tmp_path):
        pass


@as_root
def test_not_even_root_uses_a_default_folder_that_another_user_prepared(session):
    folder = runtime.default_parent() / "8000"
    folder.mkdir(parents=True)
    os.chown(folder.parent, SOMEBODY_ELSE, -1)
    with pytest.raises(ShoalError, match="not private"), claim_runtime_folder(folder):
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


def test_the_folder_and_its_sockets_are_private_whatever_the_umask(tmp_path):
    folder = tmp_path / "run"
    umask = os.umask(0)
    try:
        with claim_runtime_folder(folder):
            modes = {path.name: path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())}
    finally:
        os.umask(umask)
    assert modes == {"run": 0o700, runtime.CONTROL_SOCKET: 0o600, runtime.FRONTEND_SOCKET: 0o600}


@as_root
def test_root_may_command_another_users_server_but_not_serve_from_its_folder(tmp_path):
    os.chown(tmp_path, SOMEBODY_ELSE, -1)
    runtime.require_private(tmp_path)
    with pytest.raises(ShoalError, match="not private"), claim_runtime_folder(tmp_path):
        pass


@as_root
@pytest.mark.parametrize("below", ["", "run"])
def test_a_strangers_link_to_the_folder_is_refused_and_ones_own_is_not(tmp_path, below):
    (tmp_path / "real").mkdir(mode=0o700)
    link = tmp_path / "link"
    link.symlink_to("real")
    with claim_runtime_folder(link / below):
        pass
    os.lchown(link, SOMEBODY_ELSE, -1)
    with pytest.raises(ShoalError, match="not private"), claim_runtime_folder(link / below):
        pass


@as_root
def test_a_command_does_not_talk_to_a_stranger_in_the_folder(tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        with runtime.socket_address(tmp_path, runtime.CONTROL_SOCKET) as address:
            listener.bind(address)
        with somebody_else():
            listener.listen()
        with pytest.raises(ShoalError, match=f"user {SOMEBODY_ELSE} is listening"):
            runtime.connect(tmp_path, runtime.CONTROL_SOCKET, 1)


@as_root
def test_the_scheduler_drops_a_stranger_even_if_the_modes_let_it_in(repository):
    with Server(repository, command="scheduler") as server:
        path = server.runtime_dir / runtime.CONTROL_SOCKET
        wait_for(lambda: server.command("undrain").returncode == 0)
        with (
            runtime.socket_address(server.runtime_dir, path.name) as address,
            socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sock,
        ):
            with somebody_else(), pytest.raises(PermissionError):
                sock.connect(address)
            server.runtime_dir.chmod(0o755)
            path.chmod(0o666)
            with somebody_else():
                sock.connect(address)
            assert sock.recv(1) == b""
        server.wait_for_log(f"it comes from user {SOMEBODY_ELSE}")

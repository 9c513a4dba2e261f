"""Which folder a server's store is in."""

import os
import time
from contextlib import ExitStack, closing

import pytest

from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.ipc.reports.history import ModelHistory, RollbackHold
from shoal.scheduler.store.disk import location
from shoal.scheduler.store.store import ReleaseStore
from tests.support.store_rig import link, write


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(location, "SHARED_TEMPORARY_FOLDER", tmp_path / "var-tmp")
    with ExitStack() as stack:

        def start(repository="models", runtime="run", **flags):
            settings = Settings(model_repository=(str(tmp_path / repository),), **flags)
            return stack.enter_context(closing(ReleaseStore(settings, tmp_path / runtime)))

        yield start


def path_after(store):
    store.close()
    return store.folder.path


def test_the_default_store_goes_by_the_repository_and_not_the_port(start, tmp_path):
    link(tmp_path / "models", "r1")
    first = path_after(start())
    assert first.parent == tmp_path / "state/shoal/releases"
    assert first.stat().st_mode & 0o777 == 0o700
    link(tmp_path / "models", "r2")
    assert path_after(start(runtime="other", http_port=9000)) == first
    assert path_after(start("others")) != first
    assert path_after(start(model_config_name="big")) != first


def test_systemds_folder_comes_first_and_the_home_folder_last(start, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", "")
    assert start().folder.path.parent == tmp_path / ".local/state/shoal/releases"
    monkeypatch.setenv("STATE_DIRECTORY", f"{tmp_path}/lib:{tmp_path}/lib/models")
    assert start().folder.path.parent == tmp_path / "lib/releases"


def test_an_unusable_place_is_passed_over(start, tmp_path, caplog):
    write(tmp_path / "state")
    parent = path_after(start()).parent
    assert parent == tmp_path / f"var-tmp/shoal-releases-{os.geteuid()}"
    parent.chmod(0o777)
    assert start().folder.path.parent == tmp_path / "run"
    assert "history may not survive a restart" in caplog.text


def test_a_default_place_inside_the_repository_is_passed_over(start, tmp_path):
    assert start("state").folder.path.is_relative_to(tmp_path / "var-tmp")


def test_servers_on_one_repository_each_get_their_own_store_back(start):
    stores = {runtime: start(runtime=runtime) for runtime in "ab"}
    paths = {runtime: path_after(store) for runtime, store in stores.items()}
    assert paths["a"] != paths["b"]
    assert {runtime: start(runtime=runtime).folder.path for runtime in "ba"} == paths


def test_a_named_store_holds_one_server(start, tmp_path):
    assert start(release_dir=str(tmp_path / "store")).folder.path == tmp_path / "store"
    with pytest.raises(ShoalError, match="another server is using the release store"):
        start(release_dir=str(tmp_path / "store"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("FORMAT", "2\n", "has format 2, and this version of Shoal reads format 1"),
        ("FORMAT", "A4", "is not a release store"),
        ("notes.txt", "", "is not empty, and is not a release store"),
    ],
)
def test_a_folder_with_something_else_in_it_is_left_alone(start, tmp_path, name, content, message):
    files = {write(tmp_path / "store" / name, content), write(tmp_path / "store/tmp/precious")}
    with pytest.raises(ShoalError, match=message):
        start(release_dir=str(tmp_path / "store"))
    assert {path for path in (tmp_path / "store").rglob("*") if path.is_file()} == files


@pytest.mark.parametrize("name", ["models", "models/store", "models/m/.store"])
def test_a_named_store_must_not_look_like_a_model(start, tmp_path, name):
    with pytest.raises(ShoalError, match="would be taken for a model"):
        start(release_dir=str(tmp_path / name))
    assert not (tmp_path / "models").exists()
    start(release_dir=str(tmp_path / "models/.store"))


def test_a_named_store_that_cannot_be_made_is_an_error(start, tmp_path):
    with pytest.raises(ShoalError, match=r"cannot use the release store .* \(Not a directory\)"):
        start(release_dir=str(write(tmp_path / "file") / "store"))


@pytest.mark.parametrize(
    ("days", "state", "stays"),
    [
        (6, "gone", True),
        (8, "gone", False),
        (89, "there", True),
        (91, "there", False),
        (91, "rolled back", True),
        (91, "running", True),
        (91, "newer", True),
    ],
)
def test_long_unused_stores_of_other_servers_are_removed(start, tmp_path, days, state, stays):
    other = start("other")
    if state != "gone":
        (tmp_path / "other").mkdir()
    if state == "rolled back":
        other.save_history({"m": ModelHistory(hold=RollbackHold("a", ("b",), 1))})
    if state != "running":
        other.close()
    if state == "newer":
        write(other.folder.path / "FORMAT", "2")
    os.utime(other.folder.owner, (time.time() - days * 24 * 3600,) * 2)
    start().tidy()
    assert other.folder.path.exists() == stays
    assert len(list(other.folder.path.parent.iterdir())) == 1 + stays

"""What a model writes in its working folder that was meant for the real file system.

This process has no worker's wrappers, so its writes land where native code's would.
"""

import errno
import mmap
import os
import shutil

import pytest

from shoal.ipc.sibling_links import note_write
from shoal.scheduler.store.working_folders import builder
from shoal.scheduler.store.write_back import moving, writer
from shoal.scheduler.store.write_back.tracker import WriteTracker
from tests.support.store_rig import folder_of, large, link, write

pytestmark = pytest.mark.slow


def texts(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def save(path, text):
    write(path.with_suffix(".tmp"), text).rename(path)


def reload(rig):
    """Starts another release, and stops the last."""
    append(rig.root / "m/1/model.py", "#")
    rig.retain(source := rig.load())
    return source


def kill(rig):
    """The next use of the store finds what a killed server left."""
    rig.store.folder.unlock()
    rig._store, rig.leased = None, []
    assert rig.store


ENDINGS = {
    "a scan": lambda rig: rig.scan(),
    "an unload": lambda rig: rig.retain(),
    "an exit": lambda rig: rig.stop(),
    "a kill": kill,
}
every_ending = pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)


@pytest.fixture
def data(rig):
    """A folder elsewhere, which the model reaches through a link."""
    write(rig.top / "data/log", "first")
    link(rig.root / "m/data", rig.top / "data")
    return rig.top / "data"


@every_ending
@pytest.mark.parametrize("other_disk", [False, True])
def test_new_entries_above_the_model_reach_the_real_folders(rig, ending, other_disk, monkeypatch):
    def rename(source, target, original=os.rename):
        if str(source).startswith(str(rig.path)) != str(target).startswith(str(rig.path)):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        original(source, target)

    if other_disk:
        monkeypatch.setattr(os, "rename", rename)
    folder = folder_of(rig.load())
    write(folder / "../result", "result")
    write(folder / "../../out/deep" / os.fsdecode(b"caf\xe9"), "deep")
    ending(rig)
    assert (rig.root / "result").read_text() == "result"
    assert list(texts(rig.top / "out").values()) == ["deep"]


@every_ending
def test_writes_through_links_reach_their_targets(rig, data, ending):
    link(rig.root / "m/1/state", write(rig.top / "state", "old"))
    folder = folder_of(rig.load())
    append(folder / "data/log", ", second")
    write(folder / "data/more/new", "new")
    write(folder / "1/state", "new")
    ending(rig)
    assert texts(data) == {"log": "first, second", "more/new": "new"}
    assert (rig.top / "state").read_text() == "new"


@every_ending
def test_a_file_that_is_renamed_over_a_link_replaces_the_real_one(rig, ending):
    write(rig.root / "state", "old").chmod(0o640)
    above = folder_of(rig.load()).parent
    write(above / "state.tmp", "new").rename(above / "state")
    ending(rig)
    assert texts(rig.root) == {"state": "new", "m/1/model.py": ""}
    assert (rig.root / "state").stat().st_mode & 0o777 == 0o640


@every_ending
def test_a_rotated_log_keeps_both_parts(rig, ending):
    write(rig.root / "log", "old")
    above = folder_of(rig.load()).parent
    (above / "log").rename(above / "log.1")
    write(above / "log", "new")
    ending(rig)
    assert texts(rig.root) == {"log": "new", "log.1": "old", "m/1/model.py": ""}


def test_a_file_that_stays_open_is_followed_to_its_end(rig):
    with (folder_of(rig.load()) / "../log").open("a", buffering=1) as log:
        for lines in ("a\n", "a\nb\n"):
            log.write(lines[-2:])
            rig.scan()
            assert (rig.root / "log").read_text() == lines
        log.write("c\n")
    rig.retain()
    assert texts(rig.root) == {"log": "a\nb\nc\n", "m/1/model.py": ""}


def test_what_two_writers_wrote_is_both_kept(rig, data, caplog):
    folder = folder_of(rig.load())
    append(folder / "data/log", ", the model's")
    append(data / "log", ", another's")
    rig.scan()
    rig.retain()
    found = texts(data)
    assert found.pop("log") == "first, another's"
    ((name, text),) = found.items()
    assert (text, name in caplog.text) == ("first, the model's", True)


def test_a_restart_does_not_undo_what_was_written_while_the_server_was_dead(rig):
    write(rig.root / "state", "old")
    above = folder_of(rig.load()).parent
    write(above / "state.tmp", "the model's").rename(above / "state")
    later_ns = (above / "state").stat().st_ctime_ns + 1
    os.utime(write(rig.root / "state", "an operator's"), ns=(later_ns, later_ns))
    kill(rig)
    assert (rig.root / "state").read_text() == "an operator's"
    assert "the model's" in texts(rig.root).values()


def test_an_untouched_copy_never_replaces_a_newer_file(rig, data):
    write(data / "weights", large("a"))
    rig.load()
    write(data / "log", "newer")
    (data / "weights").unlink()
    rig.stop()
    assert texts(data) == {"log": "newer"}


def test_what_cannot_be_put_in_its_place_is_kept_in_the_store(rig, data, caplog):
    write(folder_of(rig.load()) / "data/new", "new")
    shutil.rmtree(data)
    rig.stop()
    ((name, text),) = texts(rig.path / "kept").items()
    assert (text, name in caplog.text) == ("new", True)


def test_a_copy_that_fails_leaves_the_real_file_whole(rig, data, monkeypatch):
    def copy_half(path, copy):
        with open(copy, "w") as file:  # noqa: PTH123
            file.write("ha")
        raise OSError(errno.ENOSPC, "No space left on device")

    append(folder_of(rig.load()) / "data/log", ", second")
    monkeypatch.setattr(moving, "_copy_file", copy_half)
    rig.stop()
    assert texts(data) == {"log": "first"}
    assert list(texts(rig.path / "kept").values()) == ["first, second"]


def test_temporary_files_do_not_stay_behind(rig, data, monkeypatch):
    monkeypatch.setattr(writer, "REMOVAL_DELAY_S", 0)
    folder = folder_of(rig.load())
    write(folder / "data/scratch/part", "part")
    rig.scan()
    assert "scratch/part" in texts(data)
    shutil.rmtree(folder / "data/scratch")
    rig.scan()
    assert [path.name for path in data.iterdir()] == ["log"]


def test_deleting_the_store_removes_nothing_that_a_model_wrote(rig, data, monkeypatch):
    monkeypatch.setattr(writer, "REMOVAL_DELAY_S", 0)
    write(folder_of(rig.load()) / "data/new", "new")
    rig.scan()
    shutil.rmtree(rig.path)
    rig.scan()
    rig.stop()
    assert texts(data) == {"log": "first", "new": "new"}


def test_a_models_own_output_is_no_reason_to_reload_it(rig, data):
    source = rig.load()
    write(folder_of(source) / "data/cache/part", "part")
    assert rig.scan() is source

    append(folder_of(source) / "data/log", ", second")
    assert rig.scan() is source
    append(folder_of(source) / "data/log", ", third")
    assert rig.scan() is source
    assert texts(data) == {"log": "first, second, third", "cache/part": "part"}

    write(data / "next", "deployed").rename(data / "log")
    assert rig.scan().draft


def test_writes_to_its_own_folder_stay_out_of_the_repository_and_are_reported(rig, caplog):
    write(rig.top / "build/model.py")
    link(rig.root / "m/2", rig.top / "build")
    folder = folder_of(rig.load())
    for name in ("notes", "2/cache", "2/__pycache__/model.pyc"):
        write(folder / name)
    rig.stop()
    assert (list(texts(rig.top / "build")), list(texts(rig.root))) == (
        ["model.py"],
        ["m/1/model.py"],
    )
    assert "model 'm' wrote 'notes', 'cache' in its own folder" in caplog.text


@every_ending
@pytest.mark.parametrize("name", ["data/log", "data/new", "data/deep/new", "../../state"])
def test_a_save_by_renaming_works_after_every_reload(rig, data, ending, name):
    link(rig.root / "m/1/state", write(rig.top / "state", "old"))
    for text in "123":
        save(folder_of(reload(rig)) / name, text)
    ending(rig)
    assert (rig.root / "m" / name).read_text() == "3"
    assert not [*data.rglob("*.shoal-*"), *rig.top.glob("*.shoal-*")]


@every_ending
@pytest.mark.parametrize("scans_midway", [False, True])
def test_a_log_is_rotated_whole_across_reloads(rig, data, ending, scans_midway):
    for count in range(1, 5):
        logs = folder_of(reload(rig)) / "data"
        for number in reversed(range(count)):
            (logs / (f"log.{number}" if number else "log")).rename(logs / f"log.{number + 1}")
        if scans_midway:
            rig.scan()
        write(logs / "log", str(count))
    ending(rig)
    assert texts(data) == {"log": "4", "log.1": "3", "log.2": "2", "log.3": "1", "log.4": "first"}
    assert not any(path.is_symlink() for path in data.iterdir())


@every_ending
def test_a_folder_of_outputs_can_be_set_aside_after_a_reload(rig, data, ending):
    write(folder_of(rig.load()) / "data/last/state", "1")
    folder = folder_of(reload(rig)) / "data"
    (folder / "last").rename(folder / "previous")
    write(folder / "last/state", "2")
    ending(rig)
    assert texts(data) == {"log": "first", "previous/state": "1", "last/state": "2"}


@every_ending
def test_a_link_in_a_linked_folder_can_be_swapped(rig, data, ending):
    link(data / "latest", "log")
    folder = folder_of(rig.load()) / "data"
    link(folder / "latest", write(folder / "new", "new"))
    ending(rig)
    assert (data / "latest").resolve() == data / "new"


def test_the_later_of_two_releases_saves_gets_the_name(rig, data):
    old = folder_of(rig.load())
    append(rig.root / "m/1/model.py", "#")
    new = rig.load()
    os.utime(write(old / "data/log", "the old one's"), (1, 1))
    save(folder_of(new) / "data/log", "the new one's")
    rig.retain(new)
    assert rig.scan() is new
    found = texts(data)
    assert (found.pop("log"), *found.values()) == ("the new one's", "the old one's")


@every_ending
def test_writes_to_a_mapping_are_not_lost(rig, data, ending):
    with (folder_of(rig.load()) / "data/log").open("r+b") as file:
        mapping = mmap.mmap(file.fileno(), 0)
    with mapping:
        for text in (b"again", b"final"):
            rig.scan()
            mapping[:] = text
        ending(rig)
    assert texts(data) == {"log": "final"}


def test_a_write_that_keeps_the_size_and_the_time_is_found_at_the_end(rig, data):
    path = folder_of(rig.load()) / "data/log"
    mtime_ns = path.stat().st_mtime_ns
    os.utime(write(path, "other"), ns=(mtime_ns, mtime_ns))
    rig.stop()
    assert texts(data) == {"log": "other"}


@pytest.mark.parametrize("pinned", [False, True])
def test_a_large_file_that_is_only_linked_is_no_write(rig, data, pinned, monkeypatch):
    monkeypatch.setattr(builder, "_share", os.symlink)
    rig.flags = {"release_budget": int(pinned)}
    before = write(data / "weights", large("a")).stat()
    assert (folder_of(rig.load()) / "data/weights").is_symlink()
    rig.stop()
    assert (data / "weights").lstat().st_ino == before.st_ino
    assert sorted(os.listdir(data)) == ["log", "weights"]  # noqa: PTH208


@pytest.mark.parametrize("reloads", [0, 1])
@pytest.mark.parametrize("name", ["cache/table", "cache/other"])
def test_an_operators_write_among_the_outputs_counts(rig, data, reloads, name):
    write(folder_of(source := rig.load()) / "data/cache/table", "the model's")
    source = reload(rig) if reloads else source
    assert rig.scan() is source
    write(data / name, "deployed")
    deployed = rig.load()
    assert deployed.files.release != source.files.release
    assert (folder_of(deployed) / "data" / name).read_text() == "deployed"


def test_a_write_straight_to_an_earlier_output_is_no_reason_to_reload(rig, data):
    append(folder_of(rig.load()) / "data/log", ", second")
    for _ in range(2):
        source = reload(rig)
        note_write(str(log := folder_of(source) / "data/log"))  # As a worker does.
        append(log, ", more")
        write(data / "log-wal", "as SQLite would")
        assert rig.scan() is source
    assert (data / "log").read_text() == "first, second, more, more"


def test_models_that_share_a_folder_of_logs_do_not_reload_each_other(rig, data):
    rig.write("1/model.py", "", "n")
    link(rig.root / "n/data", data)
    sources = {name: rig.load(name=name) for name in "mn"}
    for _ in range(2):
        for name, source in sources.items():
            append(folder_of(source) / f"data/{name}.log", "line")
        assert all(rig.scan(name) is source for name, source in sources.items())


def test_what_one_model_writes_is_a_change_for_one_that_only_reads(rig, data):
    rig.write("1/model.py", "", "n")
    link(rig.root / "n/data", data)
    rig.load(name="n")
    write(folder_of(rig.load()) / "data/log", "published")
    assert rig.scan("n").draft


@pytest.mark.parametrize("name", ["log", "new"])
@pytest.mark.parametrize("is_saved", [True, False], ids=["after the record", "before it"])
def test_a_restart_after_a_kill_finds_the_latest_state(rig, data, name, is_saved, monkeypatch):
    path = folder_of(rig.load()) / "data" / name
    if not is_saved:
        monkeypatch.setattr(WriteTracker, "save", lambda self, root: None)
    write(path, "1")
    rig.scan()
    write(path, "22")
    kill(rig)
    assert texts(data) == {"log": "first", name: "22"}


def test_a_file_that_the_server_may_not_write_is_not_replaced(rig, data, monkeypatch, caplog):
    write(folder_of(rig.load()) / "data/log", "oops")
    monkeypatch.setattr(writer, "_is_writable", lambda path: False)  # No mode stops root.
    rig.scan()
    rig.stop()
    assert texts(data) == {"log": "first"}
    assert list(texts(rig.path / "kept").values()) == ["oops"]
    assert "Permission denied" in caplog.text


def test_a_file_that_a_user_has_made_again_is_not_replaced(rig):
    write(rig.root / "results", "first")
    above = folder_of(rig.load()).parent
    (rig.root / "results").unlink()
    rig.scan()
    write(rig.root / "results", "the user's")
    append(above / "results", "the model's")
    rig.scan()
    rig.stop()
    assert (rig.root / "results").read_text() == "the user's"
    assert "the model's" in texts(rig.root).values()

"""What the store keeps, within what budget, and what becomes of a model that does not fit."""

import os
import resource
import shutil
from pathlib import Path

import pytest

from shoal.ipc.reports.history import HistoryAction, HistoryEntry, ModelHistory, RollbackHold
from shoal.scheduler.core.events import Retain
from shoal.scheduler.store.snapshots import importer
from shoal.workers.files.release_files import changed_file_reason
from tests.support.store_rig import MIB, folder_of, key_of, large, link, write

HISTORY = {
    "m": ModelHistory(
        (HistoryEntry(1, 1_700_000_000, HistoryAction.LOAD, "0123456789ab", (1,)),),
        RollbackHold("0123456789ab", ("ba9876543210",), 2),
        ("n",),
    )
}


def release(rig, letter, mib=2):
    rig.write("1/weights", large(letter, mib))
    return rig.load()


def test_a_release_opens_after_its_files_have_left_the_repository(rig):
    source = release(rig, "a")
    write(folder_of(source) / "own.log")
    assert rig.retain(history=[source]) == {key_of(source)}
    assert not folder_of(source).exists()
    shutil.rmtree(rig.root)
    rig.stop()
    assert rig.open(source) == source
    assert sorted(path.name for path in folder_of(source).rglob("*")) == [
        "1",
        "model.py",
        "weights",
    ]


def test_what_nothing_retains_is_removed(rig):
    running, held, earlier, refused = (release(rig, letter) for letter in "abcd")
    kept = rig.retain(running, held=[held], history=[earlier])
    assert (kept, rig.large_objects()) == (set(map(key_of, (running, held, earlier))), "abc")
    assert "no longer in the release store" in rig.reason(rig.open(refused))
    assert rig.scan().draft
    rig.load()
    assert rig.retain() == set()
    assert [list((rig.path / name).iterdir()) for name in ("objects", "releases", "run")] == [
        []
    ] * 3


def test_a_leased_source_outlives_a_retain_that_does_not_know_of_it(rig):
    source = rig.load()
    rig.store.collect(Retain(frozenset(), frozenset(), ()), [])
    assert folder_of(source).exists()


def test_a_read_only_folder_of_the_models_own_is_removed(rig):
    source = rig.load()
    write(folder_of(source) / "cache/file").parent.chmod(0o500)
    rig.retain()
    assert list(rig.path.rglob("cache/file")) == []


def test_the_oldest_history_makes_room_for_a_new_release(rig):
    rig.flags = {"release_budget": 7 * MIB}
    first, second, third = (release(rig, letter) for letter in "abc")
    rig.retain(third, history=[second, first])
    assert release(rig, "d").files.pinned == ()
    assert rig.large_objects() == "bcd"


def test_a_smaller_budget_removes_history_but_no_rollback(rig):
    first, second, third = (release(rig, letter) for letter in "abc")
    rig.stop()
    rig.flags = {"release_budget": 1}
    rig.retain(rig.load(), held=[first], history=[third, second, first])
    assert rig.large_objects() == "ac"


def test_a_model_that_cannot_fit_is_pinned_and_evicts_nothing(rig):
    rig.flags = {"release_budget": 3 * MIB}
    earlier = release(rig, "a")
    rig.retain(history=[earlier])
    source = release(rig, "b", mib=4)
    original, own = rig.root / "m/1/weights", folder_of(source) / "1/weights"
    assert [file.path for file in source.files.pinned] == [str(original)]
    assert (own.resolve(), source.files.shared) == (original, (bytes(own),))
    assert "no room for 1/weights (4 MiB)" in source.warnings[0]
    assert rig.large_objects() == "a"
    assert rig.scan() is source

    rig.stop()
    rig.flags = {}
    assert rig.load().files.release == source.files.release


def test_a_pinned_file_that_is_touched_restarts_workers_of_the_same_release(rig):
    rig.flags = {"release_budget": 1}
    before = release(rig, "a")
    assert changed_file_reason(before.files.pinned) is None
    after = release(rig, "a")
    assert "weights has changed" in changed_file_reason(before.files.pinned)
    assert changed_file_reason(after.files.pinned) is None
    assert after.files.release == before.files.release
    assert after.fingerprints != before.fingerprints
    assert after.directory != before.directory


def test_pinned_files_follow_a_link_swap_even_if_their_bytes_are_the_same(rig):
    rig.flags = {"release_budget": 1}
    rig.write("1/weights", large("a"))
    shutil.copytree(rig.root.rename(rig.top / "r1"), rig.top / "r2")
    for name in ("r1", "r2"):
        link(rig.root, name)
        assert [file.path for file in rig.load().files.pinned] == [f"{rig.top}/{name}/m/1/weights"]


def test_a_release_whose_pinned_file_has_changed_cannot_be_opened(rig):
    rig.flags = {"release_budget": MIB}
    source = release(rig, "a")
    assert rig.retain(history=[source]) == {key_of(source)}
    rig.write("1/weights", large("b"))
    assert rig.retain(history=[source]) == set()
    assert "no room to keep 1/weights, and it has changed" in rig.reason(rig.open(source))


def test_the_largest_files_of_a_model_that_cannot_fit_leave_the_budget_to_others(rig, monkeypatch):
    monkeypatch.setattr(importer, "MAX_PARTIAL_BYTES", 2 * MIB)
    rig.flags = {"release_budget": 6 * MIB}
    for letter, mib in (("a", 2), ("b", 3), ("c", 3)):
        rig.write(f"1/{letter}", large(letter, mib))
    assert [Path(file.path).name for file in rig.load().files.pinned] == ["b", "c"]


def test_a_copy_that_runs_out_of_room_leaves_nothing_and_is_pinned(rig):
    rig.write("1/weights", large("a", 4))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    draft = rig.scan()
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 * MIB, limits[1]))
    try:
        source = rig.snapshot(draft)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(source.files.pinned) == 1
    assert [path for path in (rig.path / "tmp").iterdir() if path.is_file()] == []


@pytest.mark.parametrize("name", ["model.py", "weights"])
def test_a_damaged_object_is_never_used(rig, name):
    rig.write("1/model.py", "# Code.")
    source = release(rig, "a")
    rig.retain(history=[source])
    content = (rig.root / "m/1" / name).read_bytes()
    (stored,) = (path for path in (rig.path / "objects").iterdir() if path.read_bytes() == content)
    stored.chmod(0o600)
    stored.write_bytes(bytes(len(content)))
    assert f"stored copy of 1/{name} is missing or damaged" in rig.reason(rig.open(source))
    assert rig.retain(history=[source]) == set()
    assert (folder_of(rig.load()) / "1" / name).read_bytes() == content


def test_a_damaged_manifest_goes_with_its_objects(rig, caplog):
    source = release(rig, "a")
    rig.stop()
    write(rig.path / f"releases/m/{source.files.release}.json", '{"model": ')
    assert rig.retain(history=[source]) == set()
    assert (rig.large_objects(), "damaged manifest" in caplog.text) == ("", True)


def test_a_store_that_is_deleted_under_the_server_is_made_again(rig):
    source = release(rig, "a")
    shutil.rmtree(rig.path)
    assert rig.load() == source
    assert (folder_of(source) / "1/weights").read_bytes() == large("a")


def test_a_start_clears_what_a_killed_server_left(rig):
    release(rig, "a")
    rig.stop()
    assert list((rig.path / "run").iterdir()) == list((rig.path / "tmp").iterdir()) == []
    left = [write(rig.path / name) for name in ("tmp/partial", "run/m-1/a", f"objects/{'0' * 64}")]
    assert rig.store.history == {}
    assert not any(map(os.path.exists, left))
    assert (list((rig.path / "tmp").iterdir()), rig.large_objects()) == ([], "a")


def test_history_lasts_through_a_restart(rig):
    rig.store.save_history(HISTORY)
    rig.stop()
    assert rig.store.history == HISTORY


@pytest.mark.parametrize("content", [b"", b'{"m": {"entries": 3}}', b'{"\xff": {}}'])
def test_damaged_history_is_kept_aside(rig, content, caplog):
    rig.store.save_history(HISTORY)
    rig.stop()
    write(rig.path / "history.json", content)
    assert rig.store.history == {}
    assert (rig.path / "history.json.damaged").read_bytes() == content
    assert "cannot read the history of releases" in caplog.text

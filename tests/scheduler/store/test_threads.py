"""The store's work as the shell runs it: on threads, with results posted to the loop."""

import threading
from queue import SimpleQueue

import pytest

from shoal.config.model import BrokenModel
from shoal.ipc.reports.history import ModelHistory
from shoal.scheduler.core import events
from shoal.scheduler.shell.releases.store_runner import StoreRunner
from shoal.scheduler.store import jobs, progress
from shoal.scheduler.store.jobs import LARGE_THREADS, SMALL_THREADS, StoreJob, StoreJobPool
from tests.support.server import LIMIT_S, wait_for
from tests.support.store_rig import MIB, folder_of, key_of, large

NOTHING = events.Retain(frozenset(), frozenset(), ())


class Loop:
    def __init__(self, store):
        self.posted, self.events = SimpleQueue(), []
        self.releases = StoreRunner(store, self.posted.put, self.events.append)

    def until(self, kind):
        while not (self.events and isinstance(self.events[-1], kind)):
            self.posted.get(timeout=LIMIT_S)()
        return self.events.pop()


@pytest.fixture
def loop(rig):
    loop = Loop(rig.store)
    yield loop
    loop.releases.close()


def test_a_snapshot_reports_its_progress_and_is_taken_once(rig, loop, monkeypatch):
    monkeypatch.setattr(progress, "REPORT_INTERVAL_S", 0)
    monkeypatch.setattr(progress, "LARGE_BYTES", MIB)
    rig.write("1/weights", large("a", 3))
    draft = rig.scan()
    for ticket in (1, 2):
        loop.releases.take_snapshot(events.TakeSnapshot(ticket, draft))
    first, second = loop.until(events.SnapshotReady), loop.until(events.SnapshotReady)
    assert (first.ticket, second.ticket, first.model is second.model) == (1, 2, True)
    assert {event.ticket for event in loop.events} == {1}
    assert events.SnapshotProgress(1, 2 * MIB, 3 * MIB) in loop.events

    loop.releases.open_release(events.OpenRelease(3, *key_of(first.model)))
    assert loop.until(events.SnapshotReady) == events.SnapshotReady(3, first.model)


def test_a_source_is_leased_until_a_retain_follows_its_delivery(rig, loop):
    loop.releases.take_snapshot(events.TakeSnapshot(1, rig.scan()))
    delivery = loop.posted.get(timeout=LIMIT_S)
    loop.releases.retain(NOTHING)
    assert len(loop.until(events.StoreCollected).releases) == 1
    delivery()
    source = loop.until(events.SnapshotReady).model
    loop.releases.retain(NOTHING)  # Decided earlier in the same turn than the next.
    loop.releases.retain(events.Retain(frozenset([source.directory]), frozenset(), ()))
    assert loop.until(events.StoreCollected).releases == {key_of(source)}
    loop.releases.retain(NOTHING)
    assert loop.until(events.StoreCollected).releases == set()
    assert not folder_of(source).exists()


def test_the_newest_history_is_on_disk_at_exit(rig, loop):
    for ticket in range(20):
        loop.releases.save_history(events.SaveHistory(ticket, {f"m{ticket}": ModelHistory()}))
    loop.releases.close()
    rig.stop()
    assert list(rig.store.history) == ["m19"]


def test_history_that_could_not_be_saved_is_reported_and_tried_again_at_exit(rig, loop):
    (rig.path / "history.json").mkdir()
    loop.releases.save_history(events.SaveHistory(7, {"m": ModelHistory()}))
    assert loop.until(events.HistorySaved) == events.HistorySaved(7, "Is a directory")
    (rig.path / "history.json").rmdir()
    loop.releases.close()
    rig.stop()
    assert list(rig.store.history) == ["m"]


def submit(pool, model, work, results):
    pool.submit(StoreJob(model, work, lambda done, total: None, results.append))


def test_a_small_job_never_waits_for_large_ones():
    pool, results, copying, go = StoreJobPool(), [], [], threading.Event()

    def copy(progress):
        progress.begin(1 << 40, 1)
        copying.append(1)
        go.wait(LIMIT_S)
        return "large"

    count = SMALL_THREADS + LARGE_THREADS + 1
    for number in range(count):
        submit(pool, f"large{number}", copy, results)
    submit(pool, "large0", lambda progress: "after large", results)
    submit(pool, "small", lambda progress: "small", results)
    wait_for(lambda: results and len(copying) >= LARGE_THREADS)
    assert (results, len(copying)) == (["small"], LARGE_THREADS)
    go.set()
    wait_for(lambda: len(results) == count + 2)


def test_every_job_is_answered_even_if_it_fails_or_finds_no_room(monkeypatch):
    monkeypatch.setattr(jobs, "MAX_JOBS", 1)
    pool, results, go = StoreJobPool(), [], threading.Event()
    submit(pool, "a", lambda progress: go.wait(LIMIT_S) / 0, results)
    submit(pool, "b", lambda progress: None, results)
    go.set()
    wait_for(lambda: len(results) == 2)
    assert results == [
        BrokenModel("b", "b: 1 snapshots are already waiting; try again later"),
        BrokenModel("a", "a: the snapshot failed with ZeroDivisionError; see the log"),
    ]

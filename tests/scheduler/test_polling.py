"""Poll mode applies a change once the files have stopped changing."""

import pytest

from shoal.config.model import BrokenModel
from shoal.scheduler.core.events import Log, Scan, Scanned, Spawn
from shoal.scheduler.core.limits import ControlPolicy
from shoal.scheduler.core.polling import SETTLE_NS
from tests.scheduler.models import SECOND, source
from tests.scheduler.rig import Rig

INTERVAL_NS = 15 * SECOND


@pytest.fixture
def rig():
    return Rig(source(), policy=ControlPolicy(mode="poll", poll_interval_ns=INTERVAL_NS))


@pytest.mark.parametrize(
    ("repository", "versions"), [({"m": source(versions={2: "b"})}, [2]), ({}, [])]
)
def test_a_change_is_applied_when_two_scans_agree(rig, repository, versions):
    rig.repository = repository
    rig.wait(INTERVAL_NS + SETTLE_NS - 1)
    assert rig.serving() == [1]
    rig.wait(1)
    assert rig.serving() == versions


def test_files_that_are_still_being_copied_are_left_alone(rig):
    rig.wait(INTERVAL_NS - 1)
    for size in range(10):
        rig.repository["m"] = source(versions={2: f"{size} MB"})
        rig.wait(SETTLE_NS)
    assert list(rig.workers) == [1]
    rig.wait(SETTLE_NS)
    assert (rig.serving(), list(rig.workers)) == ([2], [2])


def test_a_model_that_is_missing_from_one_scan_keeps_its_workers(rig):
    found = rig.repository.pop("m")
    rig.wait(INTERVAL_NS)
    rig.repository["m"] = found
    rig.wait(3 * INTERVAL_NS)
    assert list(rig.workers) == [1]


def test_a_broken_update_is_tried_once_and_later_changes_still_load(rig):
    rig.holding = {"loads"}
    rig.repository["m"] = source(versions={1: "syntax error"})
    rig.wait(2 * INTERVAL_NS)
    rig.load(failure="model.py, line 3")
    rig.wait(10 * INTERVAL_NS)
    assert (len(rig.done(Spawn)), rig.states) == (2, {1: "serving"})
    rig.holding = set()
    rig.repository = {"m": source(versions={1: "mended"}), "n": source("n")}
    rig.wait(2 * INTERVAL_NS)
    assert (rig.states, rig.serving("n")) == ({3: "serving", 4: "serving"}, [1])


def test_removing_a_model_that_was_broken_at_start_up_makes_the_server_ready():
    rig = Rig(BrokenModel("m", "line 3"), policy=ControlPolicy(mode="poll"))
    assert not rig.catalog.ready
    rig.repository.clear()
    rig.wait(2 * INTERVAL_NS)
    assert rig.catalog.ready


@pytest.mark.parametrize("interlude", [{"m": source(versions={2: "b"})}, {}])
def test_a_change_that_a_reload_applied_between_two_polls_can_be_rolled_back(rig, interlude):
    rig.repository = dict(interlude)
    rig.reload()
    rig.repository = {"m": source()}
    rig.wait(2 * INTERVAL_NS)
    assert rig.serving() == [1]


def test_an_unreadable_repository_unloads_nothing(rig):
    rig.holding = {"scans"}
    for _ in range(3):
        rig.wait(INTERVAL_NS)
        rig.handle(Scanned(rig.done(Scan)[-1].ticket, error="the mount is stale"))
    assert rig.serving() == [1]
    assert sum("the mount is stale" in log.text for log in rig.done(Log)) == 1

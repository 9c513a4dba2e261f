"""Poll mode applies a change once the files have stopped changing."""

from itertools import pairwise

import pytest

from shoal.config.model import BrokenModel
from shoal.scheduler.core.control.polling import MAX_RETRY_NS, SETTLE_NS
from shoal.scheduler.core.events import Scan, Scanned, WriteLog
from shoal.scheduler.core.limits import ControlPolicy
from tests.support.core.rig import Rig
from tests.support.core.sources import SECOND, source

INTERVAL_NS = 15 * SECOND


@pytest.fixture
def rig():
    return Rig(source(), policy=ControlPolicy(mode="poll", poll_interval_ns=INTERVAL_NS))


@pytest.mark.parametrize(
    ("repository", "versions"), [({"m": source(versions={2: "b"})}, [2]), ({"n": source("n")}, [])]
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


def test_a_broken_update_is_tried_again_ever_less_often_and_later_changes_still_load(rig):
    rig.holding = {"loads"}
    rig.repository["m"] = source(versions={1: "syntax error"})
    tried_ns = []
    while len(tried_ns) < 9:
        rig.wait(SECOND)
        if "loading" in rig.states.values():
            tried_ns.append(rig.now_ns)
            rig.load(failure="model.py, line 3")
    waits_ns = [later - earlier - INTERVAL_NS for earlier, later in pairwise(tried_ns)]
    assert waits_ns == [min(2**n * INTERVAL_NS, MAX_RETRY_NS) for n in range(1, 9)]
    assert rig.states == {1: "serving"}
    rig.holding = set()
    rig.repository = {"m": source(versions={1: "fixed"}), "n": source("n")}
    rig.wait(2 * INTERVAL_NS)
    assert (list(rig.states.values()), rig.serving("n")) == (["serving"] * 2, [1])


def test_a_load_that_failed_temporarily_succeeds_with_no_change_to_its_files(rig):
    rig.holding = {"loads"}
    rig.repository["m"] = source(versions={2: "b"})
    rig.wait(2 * INTERVAL_NS)
    rig.load(failure="out of memory")
    rig.holding = set()
    rig.wait(4 * INTERVAL_NS)
    assert rig.serving() == [2]


@pytest.mark.parametrize("left", [{}, {"lost+found": BrokenModel("lost+found", "no version")}])
def test_a_repository_that_is_suddenly_empty_unloads_nothing_until_it_is_reloaded(rig, left):
    rig.repository = left
    rig.wait(10 * INTERVAL_NS)
    assert rig.serving() == [1]
    assert sum("it has no models" in log.text for log in rig.done(WriteLog)) == 1
    rig.reload()
    assert rig.serving() == []


def test_one_of_two_repositories_that_is_suddenly_empty_unloads_nothing():
    a, b = source("a"), source("b")
    rig = Rig(policy=ControlPolicy(mode="poll", poll_interval_ns=SECOND), holding={"scans"})
    rig.handle(Scanned(1, ("a", "b"), (a, b), roots={"a": 0, "b": 1}))
    for _ in range(4):
        rig.wait(SECOND)
        rig.handle(Scanned(rig.done(Scan)[-1].ticket, ("a",), (a,), roots={"a": 0}))
    assert rig.serving("b") == [1]


def test_removing_a_model_that_was_broken_at_start_up_makes_the_server_ready():
    rig = Rig(BrokenModel("m", "line 3"), policy=ControlPolicy(mode="poll"))
    assert not rig.catalog.ready
    rig.repository.clear()
    rig.wait(2 * INTERVAL_NS)
    assert rig.catalog.ready


@pytest.mark.parametrize("in_between", [{"m": source(versions={2: "b"})}, {}])
def test_a_change_that_a_reload_applied_between_two_polls_can_be_rolled_back(rig, in_between):
    rig.repository = dict(in_between)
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
    assert sum("the mount is stale" in log.text for log in rig.done(WriteLog)) == 1

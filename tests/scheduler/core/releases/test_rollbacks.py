"""Where a rollback leads, which models go back with it, and how long it lasts."""

import pytest

from shoal.config.model import BrokenModel
from shoal.ipc.messages.commands import GetHistory, Rollback, UnloadModel
from shoal.scheduler.core.events import HistorySaved, Retain, SaveHistory, Scan, Scanned
from shoal.scheduler.core.limits import ControlPolicy
from shoal.scheduler.core.releases.history import MAX_ENTRIES, MAX_KEPT_RELEASES, SAVE_LIMIT_NS
from tests.support.core.rig import Rig, failure_of
from tests.support.core.sources import SECOND, ensemble, source, step
from tests.support.core.tied_models import CHAIN, served


def at(number, *names):
    """Return a source for each model, with only this version."""
    return [source(name, {number: "files"}) for name in names]


def restarted(rig, **settings):
    return Rig(*rig.repository.values(), after=rig, **settings)


@pytest.fixture
def rig():
    rig = Rig(CHAIN, *at(1, *"abc"))
    rig.reload(*at(2, *"abc"))
    return rig


def test_a_rollback_undoes_later_changes_to_the_models_that_it_takes_along(rig):
    rig.reload(*at(3, "b"))
    rig.ask(Rollback("a"))
    assert served(rig) == [1, 1, 2]


def test_a_model_that_changed_alone_goes_back_alone(rig):
    rig.reload(*at(3, "b"))
    rig.ask(Rollback("b"))
    assert served(rig) == [2, 2, 2]


@pytest.mark.parametrize("mode", ["none", "poll", "explicit"])
def test_a_rollback_outlasts_reloads_polls_and_restarts_until_any_model_changes(rig, mode):
    rig.ask(Rollback("a"))
    rig = restarted(rig, policy=ControlPolicy(mode=mode, startup_models=("m", "c")))
    rig.wait(100 * SECOND)
    rig.reload()
    assert (served(rig), rig.catalog.ready) == ([1, 1, 2], True)
    rig.reload(*at(3, "b"))
    assert served(rig) == served(restarted(rig)) == [2, 3, 2]


def test_changed_files_that_do_not_load_leave_a_rollback_in_force(rig):
    rig.ask(Rollback("a"))
    rig.reload(BrokenModel("b", "line 3"))
    rig.reload(*at(2, "b"))
    assert served(rig) == [1, 1, 2]


def test_newer_files_that_were_waiting_in_the_repository_stay_out_for_tied_models_too(rig):
    rig.reload(*at(3, "a"))
    rig.repository |= {one.name: one for one in at(4, *"abc")}
    rig.ask(Rollback("a"))
    rig.reload()
    assert served(rig) == [2, 2, 4]


def test_models_that_changed_while_the_server_was_down_go_back_together(rig):
    rig.repository |= {one.name: one for one in at(3, *"abc")}
    rig = restarted(rig)
    rig.ask(Rollback("a"))
    assert served(rig) == [2, 2, 3]


def test_an_ensemble_that_came_with_the_release_goes_and_a_new_step_stays(rig):
    added = ensemble("n", step("a", y="p"), step("d", "p"))
    rig.reload(*at(3, "a", "d"), added)
    rig.ask(Rollback("a"))
    rig.reload()
    assert (rig.serving("n"), served(rig, "ad")) == ([], [2, 3])


def test_a_model_that_came_with_the_release_goes_if_the_earlier_code_would_call_it():
    rig = Rig(source("m", calls=("a",)))
    rig.reload(source("m", {2: "files"}, calls=("a", "b")), *at(2, "a", "b"))
    rig.ask(Rollback("m"))
    assert [rig.serving(name) for name in "mab"] == [[1], [], [2]]


def test_files_that_failed_to_end_a_rollback_stay_out_after_a_restart_until_a_reload(rig):
    rig.ask(Rollback("a"))
    rig.reload(BrokenModel("b", "line 3"))
    rig = restarted(rig)
    assert served(rig, "ab") == [1, 1]
    rig.reload(*at(3, "b"))
    assert served(rig, "ab") == [2, 3]


def test_a_release_that_rollbacks_passed_on_the_way_back_can_be_deployed_again(rig):
    rig.reload(*at(3, "c"))
    rig.ask(Rollback("c"))
    rig.ask(Rollback("c"))
    rig.reload(*at(2, "c"))
    assert served(rig, "c") == [2]


def test_only_an_operator_can_unload_in_any_mode_what_only_a_rollback_keeps(rig):
    del rig.repository["c"]
    rig.reload()
    rig.ask(Rollback("c"))
    assert failure_of(rig.ask(UnloadModel("c")))
    assert failure_of(rig.ask(UnloadModel("a", by_operator=True)))
    rig.ask(UnloadModel("c", by_operator=True))
    assert (rig.serving("c"), "c" in restarted(rig).models) == ([], False)


def test_a_rollback_needs_no_repository(rig):
    rig.holding = {"scans"}
    rig.ask(Rollback("c"))
    rig.holding = set()
    rig.handle(Scanned(rig.done(Scan)[-1].ticket, error="the mount is stale"))
    rig.reload()
    assert served(rig) == [2, 2, 1]


def test_a_release_that_is_no_longer_stored_fails_the_whole_rollback(rig):
    del rig.releases["b", at(1, "b")[0].files.release]
    outcomes = rig.ask(Rollback("a")).outcomes
    assert ([one.change for one in outcomes], served(rig)) == (["failed"] * 2, [2, 2, 2])
    assert rig.ask(GetHistory("a")).history.history.hold is None


def test_a_rollback_is_answered_once_it_is_on_disk_and_says_if_it_is_not(rig):
    rig.holding = {"saves"}
    assert rig.ask(Rollback("c")) is None
    rig.handle(HistorySaved(rig.done(SaveHistory)[-1].ticket, "No space left on device"))
    assert "a restart would undo it" in failure_of(rig.answers[2]).message
    saves = len(rig.done(SaveHistory))
    rig.wait(SAVE_LIMIT_NS)
    assert len(rig.done(SaveHistory)) == saves + 1


def test_the_history_and_the_releases_that_are_kept_are_bounded():
    rig = Rig(source())
    for number in range(2, MAX_ENTRIES + 20):
        rig.reload(*at(number, "m"))
    kept = rig.done(Retain)[-1].history
    assert (len(rig.history["m"].entries), len(kept)) == (MAX_ENTRIES, MAX_KEPT_RELEASES)
    assert kept[1] == ("m", at(MAX_ENTRIES + 18, "m")[0].files.release)

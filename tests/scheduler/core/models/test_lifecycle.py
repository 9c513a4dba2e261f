"""Loading, reloading and unloading, and what the index and readiness say meanwhile."""

import pytest
from msgspec.structs import replace

from shoal.config.model import BrokenModel, InstanceSpec
from shoal.config.scheduling import Batching
from shoal.errors import Code
from shoal.ipc.messages.commands import Ask, LoadModel, SetDraining, UnloadModel
from shoal.ipc.messages.workers import Loaded
from shoal.ipc.reports.models import Change, ModelState
from shoal.scheduler.core.catalog import SEEN_LIMIT_NS
from shoal.scheduler.core.control.scans import SCAN_LIMIT_NS
from shoal.scheduler.core.events import Kill, Started
from shoal.scheduler.core.limits import ControlPolicy
from tests.support.core.rig import FRONTEND, OPERATOR, Rig, failure_of
from tests.support.core.sources import SECOND, source, spec, tensor

EXPLICIT = ControlPolicy(mode="explicit", startup_models=("m",))
EDITED = {1: "edited"}


def changes(answer):
    return [outcome.change for outcome in answer.outcomes]


def test_the_server_is_ready_only_when_every_instance_has_loaded():
    rig = Rig(source(instances=2), holding={"loads"})
    rig.load()
    assert (rig.catalog.ready, rig.index()) == (False, [("m", 1, ModelState.LOADING, "")])
    rig.load()
    assert (rig.catalog.ready, rig.index()) == (True, [("m", 1, ModelState.READY, "")])
    assert changes(rig.done(Started)[0]) == [Change.LOADED]


@pytest.mark.parametrize(("strict", "ready"), [(True, False), (False, True)])
def test_a_model_that_fails_at_start_up_counts_only_under_strict_readiness(strict, ready):
    rig = Rig(source(), BrokenModel("n", "line 3"), policy=ControlPolicy(strict_readiness=strict))
    assert rig.catalog.ready is ready
    assert rig.index() == [
        ("m", 1, ModelState.READY, ""),
        ("n", None, ModelState.UNAVAILABLE, "line 3"),
    ]


def test_only_so_many_workers_load_at_once():
    rig = Rig(source(instances=3), holding={"loads"}, concurrent_loads=2)
    assert rig.states == {1: "loading", 2: "loading"}
    rig.load()
    assert rig.states == {1: "serving", 2: "loading", 3: "loading"}


@pytest.mark.parametrize(
    ("update", "change", "workers", "versions"),
    [
        (source(instances=2), Change.UNCHANGED, [1, 2], [1]),
        (source(instances=2, retry=False), Change.UPDATED, [1, 2], [1]),
        (source(instances=3), Change.UPDATED, [1, 2, 3], [1]),
        (source(instances=1), Change.UPDATED, [1], [1]),
        (source(instances=3, stop_first=True), Change.UPDATED, [1, 2, 3], [1]),
        (source(instances=2, versions=EDITED), Change.UPDATED, [3, 4], [1]),
        (source(instances=2, versions={1: "first", 2: "b"}), Change.UPDATED, [1, 2, 3, 4], [1, 2]),
        (source(instances=2, versions={2: "b"}), Change.UPDATED, [3, 4], [2]),
        (BrokenModel("m", "line 3"), Change.FAILED, [1, 2], [1]),
    ],
)
def test_a_reload_touches_only_the_workers_that_it_must(update, change, workers, versions):
    rig = Rig(source(instances=2))
    assert changes(rig.reload(update)) == [change]
    assert (list(rig.workers), rig.serving(), rig.catalog.ready) == (workers, versions, True)


def test_traffic_shares_change_without_a_restart():
    versions = {1: "a", 2: "b"}
    rig = Rig(source(versions=versions))
    rig.reload(source(versions=versions, traffic=((1, 90), (2, 10))))
    assert (rig.models["m"].traffic, list(rig.workers)) == (((1, 90), (2, 10)), [1, 2])


def test_a_slow_new_version_disturbs_neither_requests_nor_readiness():
    rig = Rig(source(versions={1: "a", 2: "b"}))
    rig.holding = {"loads", "exits"}
    assert rig.reload(source(versions={2: "b", 3: "c"})) is None
    rig.send(version=2)
    rig.finish()
    assert (rig.results, rig.catalog.ready) == ({1: "ok"}, True)
    assert [entry[2] for entry in rig.index()] == [
        ModelState.READY,
        ModelState.READY,
        ModelState.LOADING,
    ]
    rig.load()
    assert [entry[2] for entry in rig.index()] == [
        ModelState.UNLOADING,
        ModelState.READY,
        ModelState.READY,
    ]
    rig.exit(1)
    assert rig.index()[0] == ("m", 1, ModelState.UNAVAILABLE, "unloaded")
    assert rig.states == {2: "serving", 3: "serving"}


def test_the_old_generation_serves_until_frontends_have_seen_the_switch_and_its_queue_is_empty():
    rig = Rig(source(declares=spec(Batching((8,), 60 * SECOND))))
    late = rig.request()
    rig.holding = {"catalogs"}
    assert rig.reload(source(versions={2: "b"})) is None
    rig.tell(FRONTEND, late)
    rig.see_catalog()
    assert changes(rig.answers[1]) == [Change.UPDATED]
    assert (rig.batches, list(rig.workers)) == ([[1]], [1, 2])
    rig.finish()
    assert (rig.replies[1].version, list(rig.workers)) == (1, [2])


def test_a_stuck_frontend_holds_up_a_reload_only_so_long():
    rig = Rig(source())
    late = rig.request()
    rig.holding = {"catalogs"}
    rig.reload(source(versions=EDITED))
    rig.wait(SEEN_LIMIT_NS)
    assert (changes(rig.answers[1]), list(rig.workers)) == ([Change.UPDATED], [2])
    rig.tell(FRONTEND, late)
    assert (rig.results, rig.freed) == ({1: "UNAVAILABLE"}, [1])


def test_the_queue_of_a_replaced_generation_passes_on_if_its_worker_dies():
    rig = Rig(source())
    rig.send(3)
    rig.reload(source(versions={2: "b"}))
    rig.crash()
    rig.finish_all()
    assert (rig.replies[2].version, rig.replies[3].version, list(rig.workers)) == (2, 2, [2])


@pytest.mark.parametrize(
    ("fail", "cause"),
    [
        (lambda rig: rig.load(failure="model.py, line 3"), "model.py, line 3"),
        (lambda rig: rig.exit(3, "was killed by SIGABRT"), "SIGABRT while loading"),
        (lambda rig: rig.wait(SECOND), "longer than 1000 ms"),
    ],
    ids=["raises", "dies", "hangs"],
)
def test_a_failed_update_gives_its_cause_and_leaves_the_old_generation_serving(fail, cause):
    rig = Rig(source())
    rig.holding = {"loads"}
    rig.reload(source(versions=EDITED, instances=2, load_timeout_ns=SECOND))
    rig.load()
    fail(rig)
    (outcome,) = rig.answers[1].outcomes
    assert (outcome.change, outcome.versions) == (Change.FAILED, (1,))
    assert cause in outcome.reason
    assert (rig.states, rig.catalog.ready) == ({1: "serving"}, True)


def test_a_later_reload_supersedes_one_that_is_loading_and_answers_for_both():
    rig = Rig(source())
    rig.holding = {"loads"}
    rig.reload(source(versions={2: "b"}))
    rig.reload(source(versions={3: "c"}))
    assert rig.states == {1: "serving", 3: "loading"}
    rig.load()
    assert [answer.outcomes[0].versions for answer in rig.answers.values()] == [(3,), (3,)]


def test_a_repeated_reload_joins_the_one_that_is_loading():
    rig = Rig(source())
    rig.holding = {"loads"}
    rig.reload(source(versions=EDITED))
    rig.reload()
    rig.load(2)
    assert list(map(changes, rig.answers.values())) == [[Change.UPDATED]] * 2


@pytest.mark.parametrize(("failure", "version"), [("", 2), ("out of memory", 1)])
def test_stop_first_never_runs_both_and_requests_wait(failure, version):
    rig = Rig(source())
    rig.holding = {"loads", "exits"}
    rig.reload(source(versions={2: "b"}, stop_first=True))
    rig.send()
    assert rig.states == {1: "stopping"}
    rig.exit()
    rig.load(failure=failure)
    if failure:
        assert rig.states == {2: "killed"}
        rig.exit()
        rig.load()
    rig.finish()
    assert (rig.results, rig.replies[1].version) == ({1: "ok"}, version)


def test_a_stop_first_reload_that_is_taken_back_still_waits_for_the_old_workers():
    rig = Rig(source(), holding={"exits"})
    rig.reload(source(versions=EDITED, stop_first=True))
    rig.reload(source(stop_first=True))
    assert rig.states == {1: "stopping"}
    rig.exit()
    assert rig.states == {2: "serving"}


@pytest.mark.parametrize(
    ("update", "version"),
    [
        (source(versions={2: "b"}, stop_first=True), 1),
        (source(versions=EDITED, declares=spec(inputs=(tensor("z"),)), stop_first=True), None),
    ],
    ids=["another version", "other inputs"],
)
def test_stop_first_refuses_a_waiting_request_that_the_new_model_is_not_meant_for(update, version):
    rig = Rig(source())
    rig.holding = {"loads"}
    rig.reload(update)
    rig.send(version=version)
    rig.load()
    assert (rig.results, rig.batches) == ({1: "UNAVAILABLE"}, [])


def test_a_reload_unloads_what_has_left_the_repository_after_its_queue():
    rig = Rig(source())
    rig.send(2)
    rig.repository.clear()
    assert changes(rig.reload()) == [Change.UNLOADED]
    rig.finish_all()
    assert (rig.results, rig.workers, rig.catalog.ready) == ({1: "ok", 2: "ok"}, {}, True)


def test_explicit_mode_loads_reloads_and_unloads_only_what_is_named():
    rig = Rig(source(), source("n"), policy=EXPLICIT)
    assert rig.index() == [("m", 1, ModelState.READY, ""), ("n", None, None, "")]
    assert [outcome.model for outcome in rig.reload().outcomes] == ["m"]
    assert changes(rig.ask(LoadModel("n"))) == [Change.LOADED]
    assert changes(rig.ask(UnloadModel("m"))) == [Change.UNLOADED]
    assert rig.index() == [
        ("m", 1, ModelState.UNAVAILABLE, "unloaded"),
        ("n", 1, ModelState.READY, ""),
    ]
    assert rig.catalog.ready


def test_an_operators_unload_cancels_a_load():
    rig = Rig(source(), source("n"), policy=EXPLICIT)
    rig.holding = {"loads"}
    rig.ask(LoadModel("n"))
    rig.ask(UnloadModel("n", by_operator=True))
    assert "cancelled" in rig.answers[1].outcomes[0].reason
    assert rig.states == {1: "serving"}


@pytest.mark.parametrize(
    ("policy", "command", "code", "hint"),
    [
        (None, LoadModel("m"), Code.UNAVAILABLE, "--model-control-mode=explicit"),
        (None, UnloadModel("m"), Code.UNAVAILABLE, "--model-control-mode=explicit"),
        (EXPLICIT, LoadModel("n"), Code.INVALID_ARG, "not in the repository"),
        (EXPLICIT, LoadModel("m", "{}", {"1/a": b""}), Code.INVALID_ARG, "--allow-model-upload"),
    ],
)
def test_a_command_that_cannot_be_obeyed_says_why(policy, command, code, hint):
    failure = failure_of(Rig(source(), policy=policy).ask(command))
    assert failure.code is code
    assert hint in failure.message


def test_a_scan_that_hangs_fails_its_reload_and_not_the_next():
    rig = Rig(source())
    rig.holding = {"scans"}
    rig.reload()
    rig.holding = set()
    rig.reload()
    rig.wait(SCAN_LIMIT_NS)
    assert "took longer" in failure_of(rig.answers[1]).message
    assert changes(rig.answers[2]) == [Change.UNCHANGED]


def test_draining_changes_readiness_alone():
    rig = Rig(source())
    rig.ask(SetDraining(True))
    rig.send()
    rig.finish()
    assert (rig.catalog.ready, rig.catalog.accepting, rig.results) == (False, True, {1: "ok"})
    rig.ask(SetDraining(False))
    assert rig.catalog.ready


def test_changes_that_cancel_out_within_a_turn_are_answered_at_once():
    rig = Rig(source())
    rig.tell(OPERATOR, Ask(1, SetDraining(True)), Ask(2, SetDraining(False)))
    assert list(rig.answers) == [1, 2]


def test_naming_an_instance_group_for_the_first_time_keeps_the_worker():
    rig = Rig(source())
    rig.reload(replace(source(), instances=(InstanceSpec("m_0_0"), InstanceSpec("m_0_1"))))
    assert rig.states == {1: "serving", 2: "serving"}


def test_a_replacement_that_finds_other_tensors_on_disk_is_not_given_requests():
    rig = Rig(source())
    rig.holding = {"loads"}
    rig.exit()
    rig.send()
    rig.tell(2, Loaded(spec(inputs=(tensor("z"),))))
    assert (rig.batches, rig.done(Kill)) == ([], [Kill(2)])


def test_a_worker_that_does_not_finalize_is_killed():
    rig = Rig(source(), holding={"exits"}, exit_timeout_ns=5 * SECOND)
    rig.reload(source(versions=EDITED))
    rig.wait(5 * SECOND - 1)
    assert rig.states == {1: "stopping", 2: "serving"}
    rig.wait(1)
    assert rig.done(Kill) == [Kill(1, dump_stack=True)]

"""Which models own a custom metric's series, and how long it lasts."""

import pytest
from msgspec.structs import replace

from shoal.ipc.messages.commands import GetMetrics, UnloadModel
from shoal.ipc.messages.workers import DeclareMetric, UpdateMetrics
from shoal.ipc.reports.metrics import Family, MetricKind, MetricUpdate, Series
from shoal.ipc.reports.scrapes import PageCursor, PageSection
from shoal.scheduler.core.limits import ControlPolicy
from tests.support.core.rig import Rig, failure_of
from tests.support.core.sources import source


def count(rig, peer, label, amount, kind=MetricKind.COUNTER):
    labels = (("k", label),)
    declare = DeclareMetric(0, Family("n", kind, "", [Series(labels)]))
    rig.tell(peer, declare, UpdateMetrics([MetricUpdate("n", labels, amount)]))
    return rig.answers[0]


def values(rig):
    families = rig.ask(GetMetrics(PageCursor(PageSection.CUSTOM))).page.families
    return {one.labels[0][1]: one.value for family in families for one in family.series}


def test_a_shared_series_lasts_until_its_last_model_is_unloaded():
    policy = ControlPolicy(mode="explicit", startup_models=("*",))
    rig = Rig(source("a"), source("b"), policy=policy)
    a, b = rig.workers
    count(rig, a, "shared", 1)
    count(rig, a, "own", 2)
    count(rig, b, "shared", 4)
    assert values(rig) == {"shared": 5, "own": 2}
    rig.ask(UnloadModel("a"))
    assert values(rig) == {"shared": 5}
    rig.ask(UnloadModel("b"))
    assert rig.ask(GetMetrics(PageCursor(PageSection.CUSTOM))).page.families == []


def test_a_reload_keeps_a_series_that_the_new_workers_have_not_declared_yet():
    rig = Rig(source())
    count(rig, 1, "x", 3)
    rig.reload(source(versions={1: "second"}))
    assert list(rig.workers) == [2]
    assert failure_of(count(rig, 2, "x", 1)) is None
    assert values(rig) == {"x": 4}


def test_a_new_version_takes_over_only_the_series_that_it_declares():
    rig = Rig(source())
    count(rig, 1, "both", 3)
    count(rig, 1, "old", 1)
    rig.holding.add("loads")
    rig.reload(source(versions={2: "first"}))
    count(rig, 2, "both", 1)
    rig.load()
    assert values(rig) == {"both": 4}


def test_a_failed_load_leaves_its_names_free():
    rig = Rig(source("a"), source("b"), holding=["loads"], concurrent_loads=2)
    count(rig, 1, "x", 3)
    assert "already a counter" in failure_of(count(rig, 2, "y", 0, MetricKind.GAUGE)).message
    rig.load(1, failure="no")
    count(rig, 2, "x", 1, MetricKind.GAUGE)
    assert values(rig) == {"x": 1}


@pytest.mark.parametrize("fields", [{}, {"backend": "vllm", "backend_file": "vllm/model.py"}])
def test_a_python_model_can_neither_take_nor_join_an_engines_metric(fields):
    rig = Rig(replace(source("a"), **fields), replace(source("b"), backend="vllm"))
    python, engine = rig.workers

    def failure(peer, kind):
        rig.tell(peer, DeclareMetric(0, Family("shoal_llm_input_tokens_total", kind, "")))
        return failure_of(rig.answers[0])

    assert "server's own" in failure(python, MetricKind.GAUGE).message
    assert failure(engine, MetricKind.COUNTER) is None
    assert "server's own" in failure(python, MetricKind.COUNTER).message

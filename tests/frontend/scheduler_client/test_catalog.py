"""Which version a request goes to."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.config.model import ModelSpec
from shoal.errors import Code, ShoalError
from shoal.frontend.scheduler_client.catalog import FrontendCatalog
from shoal.ipc.messages.catalog import CatalogUpdate, ModelEntry, VersionEntry

SPEC = ModelSpec("m", "python", 0, (), ())


def catalog_of(versions, traffic=None, unavailable=(), loading=False):
    entries = tuple(VersionEntry(v, v, SPEC, "crashed" * (v in unavailable)) for v in versions)
    entry = ModelEntry(entries, tuple((traffic or {}).items()), loading)
    catalog = FrontendCatalog()
    catalog.update(CatalogUpdate(1, True, True, {"m": entry}))
    return catalog


def turns(catalog, count, version=""):
    return [catalog.choose("m", version).version for _ in range(count)]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(0, 30), min_size=1, max_size=4).filter(any))
def test_every_round_of_requests_is_split_exactly_by_weight(weights):
    traffic = dict(enumerate(weights, 1))
    catalog = catalog_of(traffic, traffic)
    for _ in range(2):
        assert Counter(turns(catalog, sum(weights))) == Counter(traffic)


def test_a_canarys_turns_are_spread_out():
    chosen = turns(catalog_of([1, 2], {1: 90, 2: 10}), 100)
    assert [chosen[start : start + 10].count(2) for start in range(0, 100, 10)] == [1] * 10


def test_without_a_split_the_highest_version_serves():
    assert turns(catalog_of([2, 10]), 3) == [10, 10, 10]


@pytest.mark.parametrize("version", ["2", "02"])
def test_a_named_version_ignores_the_split(version):
    assert turns(catalog_of([1, 2], {1: 1, 2: 0}), 3, version) == [2, 2, 2]


@pytest.mark.parametrize("version", ["0", "00"])
def test_version_0_is_found_while_it_serves_and_while_it_lingers(version):
    entry = ModelEntry((VersionEntry(0, 2, SPEC),), (), False, (VersionEntry(0, 1, SPEC),))
    catalog = FrontendCatalog()
    catalog.update(CatalogUpdate(1, True, True, {"m": entry}))
    assert catalog.find("m", version).generation == 2
    assert [target.generation for target in catalog.replaced_versions("m", version)] == [1]


def test_a_crashing_canary_gets_no_share():
    assert turns(catalog_of([1, 2], {1: 1, 2: 1}, unavailable=[2]), 3) == [1, 1, 1]


def test_a_version_that_is_not_serving_gets_no_share():
    assert turns(catalog_of([1], {1: 1, 2: 1}), 3) == [1, 1, 1]


def test_a_split_model_with_no_version_yet_is_unavailable():
    with pytest.raises(ShoalError, match="still loading") as caught:
        turns(catalog_of([], {1: 1, 2: 1}, loading=True), 1)
    assert caught.value.code is Code.UNAVAILABLE


def test_an_unknown_version_lists_those_that_serve():
    with pytest.raises(ShoalError, match="has no version '3'; it serves 1, 2"):
        turns(catalog_of([1, 2]), 1, "3")


@pytest.mark.parametrize(
    ("name", "version", "starting", "count"),
    [("m", "", False, 1), ("m", "1", False, 1), ("x", "", True, 1), ("x", "", False, 0)],
)
def test_only_an_inference_that_comes_too_early_is_reported(name, version, starting, count):
    heard = []
    catalog = FrontendCatalog(lambda: heard.append(name))
    loading = {"m": ModelEntry((), (), True)}
    catalog.update(CatalogUpdate(1, False, True, loading, starting=starting))
    for look_up in (catalog.find, catalog.choose):
        with pytest.raises(ShoalError):
            look_up(name, version)
    assert len(heard) == count


def test_no_model_is_unknown_until_the_scheduler_has_started():
    catalog = FrontendCatalog()
    for starting, code in ((True, Code.UNAVAILABLE), (False, Code.NOT_FOUND)):
        catalog.update(CatalogUpdate(1, False, True, {}, starting=starting))
        with pytest.raises(ShoalError) as raised:
            catalog.choose("m", "")
        assert raised.value.code is code

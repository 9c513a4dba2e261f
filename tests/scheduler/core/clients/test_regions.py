"""The core's list of clients' shared memory regions."""

from shoal.errors import Code
from shoal.ipc.messages.catalog import CatalogSeen
from shoal.ipc.messages.commands import RegisterRegion, UnregisterRegion
from shoal.ipc.reports.regions import Region
from shoal.scheduler.core import events
from shoal.scheduler.core.clients import regions
from tests.support.core.rig import FRONTEND, Rig, failure_of

OTHER = -3


def register(rig, name):
    return rig.ask(RegisterRegion(Region(name, "/key", 0, 8, 1, 2)))


def test_a_call_is_answered_only_when_every_frontend_has_seen_the_list():
    rig = Rig(holding=["catalogs"])
    rig.handle(events.FrontendJoined(OTHER))
    assert (register(rig, "a"), register(rig, "a")) == (None, None)
    assert list(rig.catalog.regions) == ["a"]
    rig.tell(FRONTEND, CatalogSeen(rig.catalog.epoch))
    assert not rig.answers
    rig.tell(OTHER, CatalogSeen(rig.catalog.epoch))
    assert (failure_of(rig.answers[1]), failure_of(rig.answers[2]).code) == (
        None,
        Code.ALREADY_EXISTS,
    )
    assert rig.ask(UnregisterRegion("a")) is None
    assert rig.catalog.regions == {"a": None}


def test_a_new_frontend_gets_the_whole_list_and_others_only_the_changes():
    rig = Rig()
    for name in "abc":
        register(rig, name)
    assert list(rig.catalog.regions) == ["c"]
    rig.ask(UnregisterRegion("b"))
    rig.handle(events.FrontendJoined(OTHER))
    assert list(rig.catalog.regions) == ["a", "c"]


def test_the_same_region_registered_again_is_a_new_one():
    rig = Rig()
    register(rig, "a")
    first = rig.catalog.regions["a"]
    rig.ask(UnregisterRegion("a"))
    register(rig, "a")
    assert rig.catalog.regions["a"] not in (first, None)


def test_the_list_is_bounded(monkeypatch):
    monkeypatch.setattr(regions, "MAX_REGIONS", 2)
    rig = Rig()
    assert [failure_of(register(rig, name)) for name in "ab"] == [None, None]
    assert "the limit is 2" in failure_of(register(rig, "c")).message
    rig.ask(UnregisterRegion(""))
    assert rig.catalog.regions == {"a": None, "b": None}
    assert failure_of(register(rig, "c")) is None

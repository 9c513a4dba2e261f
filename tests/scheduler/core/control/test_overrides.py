"""Configurations and files that come with a load request, and the folders that hold them."""

import pytest
from msgspec.structs import replace

from shoal.config.model import BrokenModel, Override
from shoal.ipc.messages.commands import LoadModel, UnloadModel
from shoal.scheduler.core.control.scans import SCAN_LIMIT_NS
from shoal.scheduler.core.events import RemoveUpload, Scan, Scanned, StopSignalled
from shoal.scheduler.core.limits import ControlPolicy
from tests.support.core.rig import Rig, failure_of
from tests.support.core.sources import source

UPLOAD = LoadModel("m", "{}", {"1/model.py": b""})


@pytest.fixture
def rig():
    return Rig(source(), policy=ControlPolicy(mode="explicit", allow_upload=True))


def begin_upload(rig):
    rig.holding.add("scans")
    rig.ask(UPLOAD)
    rig.holding.remove("scans")


def store(rig, directory, found=None):
    found = found or replace(source(versions={1: directory}), directory=directory)
    rig.handle(Scanned(rig.done(Scan)[-1].ticket, (), (found,), directory))


def removed(rig):
    return [effect.directory for effect in rig.done(RemoveUpload)]


def test_an_override_lasts_through_reloads_until_the_next_load(rig):
    rig.ask(LoadModel("m", '{"max_batch_size": 4}'))
    rig.reload()
    assert rig.done(Scan)[-1].overrides == {"m": Override('{"max_batch_size": 4}')}
    rig.ask(LoadModel("m"))
    assert rig.done(Scan)[-1].overrides == {}
    rig.reload()
    assert rig.done(Scan)[-1].overrides == {}


def test_an_override_ends_when_the_model_is_unloaded(rig):
    rig.ask(LoadModel("m", '{"max_batch_size": 4}'))
    rig.ask(UnloadModel("m"))
    rig.reload()
    assert rig.done(Scan)[-1].overrides == {}


def test_uploaded_files_stay_until_their_last_worker_has_exited(rig):
    rig.holding = {"exits"}
    for directory in ("old", "new"):
        begin_upload(rig)
        store(rig, directory)
    assert removed(rig) == []
    rig.exit()
    assert removed(rig) == ["old"]
    rig.ask(UnloadModel("m"))
    rig.exit()
    assert removed(rig) == ["old", "new"]


def test_an_upload_that_cannot_be_read_is_removed(rig):
    begin_upload(rig)
    store(rig, "folder", BrokenModel("m", "line 3"))
    assert removed(rig) == ["folder"]


def test_an_upload_that_does_not_load_is_removed(rig):
    rig.holding = {"loads"}
    begin_upload(rig)
    store(rig, "folder")
    rig.load(failure="line 3")
    assert removed(rig) == ["folder"]


@pytest.mark.parametrize(
    "meanwhile",
    [lambda rig: rig.wait(SCAN_LIMIT_NS), lambda rig: rig.handle(StopSignalled())],
    ids=["the scan's limit", "a stop"],
)
def test_an_upload_that_is_stored_too_late_is_removed(rig, meanwhile):
    begin_upload(rig)
    meanwhile(rig)
    store(rig, "folder")
    assert (removed(rig), rig.workers) == (["folder"], {})
    assert failure_of(rig.answers[1]) is not None

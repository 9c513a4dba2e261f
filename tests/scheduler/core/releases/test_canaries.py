"""When a canary loses its traffic, and for how long."""

import pytest

from tests.support.core.pipeline_rig import PipelineRig
from tests.support.core.rig import FRONTEND, Rig
from tests.support.core.sources import SECOND, ensemble, source, step

SPLIT = {"versions": {1: "a", 2: "b"}, "traffic": ((1, 50), (2, 50))}


def exercise(rig, model="m", failing=(2,), names_version=False):
    """Send ten requests to each of two versions, and fail those of the `failing` ones."""
    for version in (1, 2) * 10:
        request = rig.request(model=model, version=version)
        request.names_version = names_version
        rig.tell(FRONTEND, request)
        rig.finish(raised=version in failing)
    rig.wait(SECOND)


@pytest.mark.parametrize(
    ("how", "left"),
    [
        ({}, [1]),
        ({"failing": (1,)}, [2]),
        ({"failing": (1, 2)}, [1, 2]),
        ({"names_version": True}, [1, 2]),
    ],
    ids=["the canary fails", "its peer fails", "both fail", "a client that names it is at fault"],
)
def test_a_version_loses_its_traffic_only_if_it_alone_fails(how, left):
    rig = Rig(source(**SPLIT))
    exercise(rig, **how)
    assert [version for version, _ in rig.models["m"].traffic] == left


def test_a_demotion_outlasts_a_reload_until_the_canarys_files_change():
    rig = Rig(source(**SPLIT))
    exercise(rig)
    rig.reload()
    assert rig.models["m"].traffic == ((1, 50),)
    rig.reload(source(**SPLIT | {"versions": {1: "a", 2: "fixed"}}))
    assert rig.models["m"].traffic == SPLIT["traffic"]


def test_tied_canaries_with_the_same_split_lose_their_traffic_together():
    models = (source(name, **SPLIT) for name in "abc")
    rig = PipelineRig(ensemble("m", step("a", y="p"), step("b", "p")), *models)
    exercise(rig, "b")
    assert [len(rig.models[name].traffic) for name in "abc"] == [1, 1, 2]

"""Several models on one GPU's slices, which are written as letters."""

import pytest
from msgspec.structs import replace

from shoal.config.model import BrokenModel
from shoal.ipc.messages.commands import LoadModel, UnloadModel
from shoal.scheduler.core.gpus.placement import place_all
from shoal.scheduler.core.limits import ControlPolicy
from tests.support.core.gpu_rig import GpuRig
from tests.support.core.sources import source
from tests.support.gpu.inventories import (
    EXCLUSIVE,
    LARGE,
    SMALL,
    machine,
    mig,
    scanned,
    short,
    sliced,
    uuid,
)

SLICES = sliced(0, a=SMALL, b=SMALL, c=SMALL, d=LARGE)
ANYWHERE = "instance_group { kind: KIND_GPU }"
A, B, ONE, TWO, THREE = map(mig, (uuid("a"), uuid("b"), *(f"{SMALL}:{n}" for n in (1, 2, 3))))
ALL = mig(SMALL)


def apply(before, configs, devices=SLICES):
    found = [scanned(config, name) for name, config in configs.items()]
    return place_all(found, before, *machine(devices))


def check(results, expected):
    """Each of `expected` is a model's slices, or some words of its error."""
    assert results.keys() == expected.keys()
    for name, one in results.items():
        if " " in expected[name]:
            assert expected[name] in one.reason
        else:
            assert not isinstance(one, BrokenModel), one.reason
            assert "".join(short(each.devices[0]) for each in one.instances) == expected[name]


@pytest.mark.parametrize(
    ("configs", "expected"),
    [
        ({"x": ONE, "y": ONE, "z": TWO}, {"x": "a", "y": "b", "z": "ac"}),
        ({"w": ALL, "x": TWO, "y": TWO, "z": TWO}, {"w": "abc", "x": "ab", "y": "ac", "z": "bc"}),
        ({"x": ANYWHERE, "y": ONE + EXCLUSIVE}, {"x": "bcd", "y": "a"}),
        ({"x": ALL, "y": TWO + EXCLUSIVE}, {"x": "c", "y": "ab"}),
        ({"x": ALL + EXCLUSIVE, "y": ONE + EXCLUSIVE}, {"x": "bc", "y": "a"}),
        ({"x": ONE + EXCLUSIVE, "y": A + EXCLUSIVE}, {"x": "b", "y": "a"}),
        ({"x": ONE + EXCLUSIVE, "y": A}, {"x": "b", "y": "a"}),
        ({"x": A, "y": A + EXCLUSIVE}, {"x": f"slice {uuid('a')} is reserved for 'y'", "y": "a"}),
        (
            {"x": TWO + EXCLUSIVE, "y": TWO + EXCLUSIVE},
            {"x": "ab", "y": "too few 1g.10gb slices are left: the others are in use by 'x'"},
        ),
        (
            {"x": ANYWHERE, "y": ALL + EXCLUSIVE, "z": mig(LARGE) + EXCLUSIVE},
            {"x": "no usable GPU: GPU 0 is reserved for 'y', 'z'", "y": "abc", "z": "d"},
        ),
    ],
)
def test_models_share_the_slices_at_start_and_stay_there(configs, expected):
    results = apply({}, configs)
    check(results, expected)
    serving = {name: one for name, one in results.items() if not isinstance(one, BrokenModel)}
    check(apply(serving, configs), expected)


@pytest.mark.parametrize(
    ("first", "then", "expected"),
    [
        # A reload of all: others make room for a reservation, if they have anywhere to go.
        ({"x": ANYWHERE}, {"x": ANYWHERE, "y": ONE + EXCLUSIVE}, {"x": "bcd", "y": "a"}),
        ({"x": ONE}, {"x": ONE, "y": ONE + EXCLUSIVE}, {"x": "a", "y": "b"}),
        ({"x": ONE}, {"x": ONE, "y": A + EXCLUSIVE}, {"x": "b", "y": "a"}),
        ({"x": A}, {"x": A, "y": A + EXCLUSIVE}, {"x": "a", "y": "is in use by 'x'"}),
        ({"x": THREE}, {"x": THREE, "y": ONE + EXCLUSIVE}, {"x": "abc", "y": "in use by 'x'"}),
        ({"y": ONE}, {"x": ONE, "y": ONE}, {"x": "b", "y": "a"}),
        # A reservation lasts until its model lets go of it.
        (
            {"y": ALL + EXCLUSIVE},
            {"x": ONE + EXCLUSIVE, "y": ALL + EXCLUSIVE},
            {"x": "in use by 'y'", "y": "abc"},
        ),
        ({"y": A + EXCLUSIVE}, {"x": A + EXCLUSIVE, "y": ONE}, {"x": "a", "y": "b"}),
        (
            {"x": A + EXCLUSIVE, "y": B + EXCLUSIVE},
            {"x": B + EXCLUSIVE, "y": A + EXCLUSIVE},
            {"x": "b", "y": "a"},
        ),
        (
            {"y": A + EXCLUSIVE},
            {"x": A, "y": mig("7g.80gb")},
            {"x": "is reserved for 'y'", "y": "it needs 1 MIG slice"},
        ),
        ({"y": A + EXCLUSIVE}, {"x": A, "y": "not a config"}, {"x": "is reserved for 'y'"}),
        # A load of one moves no other.
        ({"x": ANYWHERE}, {"y": ONE + EXCLUSIVE}, {"y": "in use by 'x'"}),
        ({"x": ONE}, {"y": ALL + EXCLUSIVE}, {"y": "bc"}),
        ({"x": TWO + EXCLUSIVE}, {"y": ANYWHERE}, {"y": "cd"}),
        ({"x": B}, {"x": TWO + EXCLUSIVE}, {"x": "ab"}),
    ],
)
def test_a_later_load_respects_what_is_serving(first, then, expected):
    check(apply(apply({}, first), then), expected)


def test_a_reservation_outlasts_a_neighbour_that_failed_to_move():
    before = apply({}, {"x": ANYWHERE}) | apply({}, {"y": A + EXCLUSIVE})
    check(apply(before, {"y": A + EXCLUSIVE}), {"y": "a"})
    check(apply(before, {"x": ANYWHERE, "y": A + EXCLUSIVE}), {"x": "bcd", "y": "a"})


def test_a_reload_follows_a_changed_layout():
    configs = {"x": TWO + EXCLUSIVE, "y": ANYWHERE, "z": mig(LARGE)}
    changed = sliced(0, b=SMALL, e=SMALL, f=SMALL)
    results = apply(apply({}, configs), configs, changed)
    check(results, {"x": "be", "y": "f", "z": "have 3 of 1g.10gb"})


def for_rig(name, config):
    read, model = scanned(config, name), source(name)
    groups = {"instance_group": read.config["instance_group"]}
    return replace(model, config=model.config | groups, placement_requests=read.placement_requests)


def test_an_unload_ends_a_reservation():
    models = for_rig("x", A + EXCLUSIVE), for_rig("y", A)
    rig = GpuRig(
        *models, devices=SLICES, policy=ControlPolicy(mode="explicit", startup_models=("x",))
    )
    assert "is reserved for 'x'" in rig.ask(LoadModel("y")).outcomes[0].reason
    rig.ask(UnloadModel("x"))
    assert not rig.ask(LoadModel("y")).outcomes[0].reason
    assert rig.places == [uuid("a")]


def test_a_reload_restarts_only_the_workers_that_must_move():
    rig = GpuRig(for_rig("x", ANYWHERE), devices=SLICES)
    before = {short(one.load.instance.devices[0]): peer for peer, one in rig.workers.items()}
    rig.reload(for_rig("y", B + EXCLUSIVE))
    after = {short(one.load.instance.devices[0]): peer for peer, one in rig.workers.items()}
    assert len(rig.workers) == 4
    assert [letter for letter in "abcd" if before[letter] != after[letter]] == ["b"]

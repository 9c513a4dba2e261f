"""Where one model's instances go. A GPU is written as its number, and a slice as its letter."""

import pytest
from msgspec.structs import replace

from shoal.config.devices import visible_among
from shoal.config.placement.assign import Neighbours, place
from shoal.errors import ConfigError
from tests.support.gpu.inventories import (
    LARGE,
    SMALL,
    gpu,
    group,
    machine,
    mig,
    scanned,
    short,
    sliced,
    uuid,
)

CPU, GPU, MODEL = (group(f"kind: KIND_{kind}") for kind in ("CPU", "GPU", "MODEL"))
THREE = [gpu(0), gpu(1), gpu(2)]
MIXED = [gpu(0), *sliced(1, a=SMALL, b=SMALL, c=LARGE), *sliced(2, d=SMALL)]
UNEVEN = [gpu(0, "5.2"), gpu(1), *sliced(2)]


def placed(config, devices, backend="python", **rules):
    return place(scanned(config, backend=backend), *machine(devices, **rules), Neighbours())


def layout(source):
    return " ".join(one.kind + "".join(map(short, one.devices)) for one in source.instances)


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        (None, "012"),
        ("", ""),
        ("-1", ""),
        ("NoDevFiles", ""),
        ("2,0", "20"),
        (" 2 , 00,", "20"),
        ("0,-1,2", "0"),
        ("0,7,2", "0"),
        ("0,0,2", "0"),
        ("GPU-20f,0", "20"),
        ("GPU-1", "1"),
        ("GPU-", ""),
        (f"{uuid('c')},MIG-a", "ca"),
    ],
)
def test_the_servers_own_variable_chooses_and_orders_the_devices(variable, expected):
    assert "".join(map(short, visible_among(MIXED, variable))) == expected


@pytest.mark.parametrize(
    ("config", "devices", "visible", "expected"),
    [
        ("", [], None, "CPU"),
        ("", THREE, "", "CPU"),
        ("", THREE, None, "GPU0 GPU1 GPU2"),
        (group("kind: KIND_CPU count: 2"), THREE, None, "CPU CPU"),
        (group("kind: KIND_GPU count: 2"), THREE, "2,0", "GPU2 GPU2 GPU0 GPU0"),
        (group("gpus: [2, 0, 2]"), THREE, None, "GPU2 GPU0"),
        (group("gpus: 0") + CPU, THREE, "2,1", "GPU2 CPU"),
        (group("kind: KIND_GPU passive: true") + CPU, [], None, "CPU"),
        (GPU, UNEVEN, None, "GPU1"),
        (MODEL, [], None, "MODEL"),
        (group("kind: KIND_MODEL count: 2"), THREE, None, "MODEL012 MODEL012"),
        (group("kind: KIND_MODEL gpus: [2, 1]"), THREE, None, "MODEL21"),
        (MODEL, MIXED, None, "MODEL0"),
        (MODEL + mig(LARGE), MIXED, None, "MODELc"),
        (GPU, MIXED, None, "GPU0 GPUa GPUb GPUc GPUd"),
        (GPU, MIXED, uuid("b"), "GPUb"),
        (GPU, MIXED, f"2,{uuid('d')}", "GPUd"),
        (group("gpus: 1"), MIXED, None, "GPUa GPUb GPUc"),
        (mig(SMALL), MIXED, None, "GPUa GPUb GPUd"),
        (mig(SMALL) + group("gpus: 2"), MIXED, None, "GPUd"),
        (mig(f"{SMALL}:2") + group("count: 2"), MIXED, None, "GPUa GPUa GPUb GPUb"),
        (mig(f"{SMALL}:1,{LARGE}"), MIXED, None, "GPUa GPUc"),
        (mig(f"{SMALL}:1,{uuid('a')}"), MIXED, None, "GPUa GPUb"),
        (group('profile: "MIG-3g.40gb"') + GPU + mig(uuid("d")), MIXED, None, "GPUc GPUd"),
    ],
)
def test_instances_go_where_their_groups_ask(config, devices, visible, expected):
    source = placed(config, devices, visible=visible)
    assert layout(source) == expected
    assert len({one.name for one in source.instances}) == len(source.instances)
    assert not [warning for warning in source.warnings if "passive" not in warning]


@pytest.mark.parametrize("config", ["", CPU, group("count: 2") + MODEL])
def test_without_gpus_a_model_that_asks_for_none_is_as_it_was_scanned(config):
    source = scanned(config)
    assert place(source, *machine([]), Neighbours()) == source


REFUSALS = [
    (GPU, [], {}, "there is no usable GPU: NVIDIA's driver is not installed"),
    (group("gpus: 0"), [], {}, "there is no usable GPU"),
    (mig(SMALL), [], {}, "there is no usable GPU"),
    (GPU, [], {"monitored": True}, "there is no usable GPU: NVML lists none"),
    (GPU, [], {"problem": "NVML is stuck"}, "there is no usable GPU: NVML is stuck"),
    (GPU, THREE, {"visible": "7"}, "CUDA_VISIBLE_DEVICES='7' leaves none"),
    (group("gpus: [0, 2]"), THREE, {"visible": "1,2"}, "there is no GPU 2: the server sees 2"),
    (group("gpus: -1"), THREE, {}, "there is no GPU -1"),
    (
        group("gpus: [0, 1]"),
        UNEVEN,
        {},
        "GPU 0 has compute capability 5.2, below --min-supported-compute-capability=6.0",
    ),
    (group("gpus: [1, 2]"), UNEVEN, {}, "GPU 2 is in MIG mode, and has no slices"),
    (GPU, UNEVEN, {"visible": "0,2"}, "capability=6.0; GPU 1 is in MIG mode, and has no slices"),
    (mig(SMALL), THREE, {}, "1 MIG slice of 1g.10gb, and the GPUs that it may use have no slices"),
    (
        mig(f"{LARGE}:2"),
        MIXED,
        {},
        "2 MIG slices of 3g.40gb, and the GPUs that it may use have 3 of 1g.10gb, 1 of 3g.40gb",
    ),
    (mig(uuid("a")), MIXED, {"visible": "2"}, f"it needs the slice {uuid('a')}, and the GPUs"),
]


@pytest.mark.parametrize(("config", "devices", "rules", "expected"), REFUSALS)
def test_a_model_goes_without_its_gpus_only_under_the_flag(config, devices, rules, expected):
    with pytest.raises(ConfigError) as caught:
        placed(config, devices, **rules)
    assert expected in caught.value.message
    assert "--cpu-fallback=true" in caught.value.hint

    source = placed(config, devices, cpu_fallback=True, **rules)
    assert layout(source) == "CPU"
    assert source.warnings == (f"model 'm' runs on the CPU: {caught.value.message}",)


def test_tensorrt_never_falls_to_the_cpu():
    with pytest.raises(ConfigError, match="there is no usable GPU") as caught:
        placed("", [], "tensorrt", cpu_fallback=True)
    assert caught.value.hint == "TensorRT needs a GPU, even under --cpu-fallback=true"


@pytest.mark.parametrize(
    ("config", "devices", "rules", "expected", "warning"),
    [
        ("", [], {"problem": "NVML is stuck"}, "CPU", "runs on the CPU: there is no usable GPU"),
        ("", UNEVEN, {"visible": "0"}, "CPU", "GPU 0 has compute capability 5.2"),
        (MODEL + mig(SMALL), MIXED, {}, "MODELa", f"gets only {uuid('a')}: a process of KIND_M"),
        (group("kind: KIND_MODEL gpus: [0, 2]"), MIXED, {}, "MODEL0", "gets only GPU-00f"),
        (group('host_policy: "x"'), [], {}, "CPU", "--host-policy does not define 'x'"),
    ],
)
def test_getting_less_than_expected_is_a_warning(config, devices, rules, expected, warning):
    source = placed(config, devices, **rules)
    assert layout(source) == expected
    assert [warning in each for each in source.warnings] == [True]


def test_a_backend_that_can_use_no_gpu_says_why():
    def obstructed(config):
        source = scanned(config)
        source = replace(
            source,
            placement_requests=(
                replace(source.placement_requests[0], no_gpu_reason="a CPU build"),
            ),
        )
        return place(source, *machine(THREE), Neighbours())

    assert obstructed("").warnings == ("model 'm' runs on the CPU: a CPU build",)
    with pytest.raises(ConfigError, match="a CPU build"):
        obstructed(GPU)


def test_the_limit_on_instances_counts_every_device():
    with pytest.raises(ConfigError, match="at most 1024 instances, on all its devices"):
        placed(group("count: 400"), THREE, cpu_fallback=True)


@pytest.mark.parametrize(
    ("config", "policies", "expected"),
    [
        (CPU, {}, [()]),
        (GPU, {}, [(2, 3), (0, 1)]),
        (MODEL, {}, [(0, 1, 2, 3)]),
        (CPU + MODEL, {"cpu": (8,), "model": (9,)}, [(8,), (9,)]),
        (GPU, {"gpu_0": (8,), "cpu": (9,)}, [(8,), (0, 1)]),
        (group('host_policy: "x"') + CPU, {"x": (8,), "gpu_0": (9,)}, [(8,), (8,), ()]),
    ],
)
def test_cores_come_from_a_policy_or_else_from_the_gpu(config, policies, expected):
    devices = [gpu(0, cores=(0, 1)), gpu(1, cores=(2, 3))]
    source = placed(config, devices, visible="1,0", host_policies=policies)
    assert [one.cores for one in source.instances] == expected


@pytest.mark.parametrize(
    ("config", "devices", "expected"),
    [
        ("", THREE, [("KIND_GPU", [0, 1, 2])]),
        ("", [], [("KIND_CPU", [])]),
        (
            group("gpus: 1") + CPU + MODEL,
            THREE,
            [("KIND_GPU", [1]), ("KIND_CPU", []), ("KIND_MODEL", [])],
        ),
        (mig(SMALL), MIXED, [("KIND_GPU", [1, 2])]),
        (group("kind: KIND_GPU gpus: 1"), [], [("KIND_CPU", [])]),
    ],
)
def test_the_configuration_shows_where_each_group_went(config, devices, expected):
    groups = placed(config, devices, cpu_fallback=True).config["instance_group"]
    assert [(one["kind"], one["gpus"]) for one in groups] == expected


def test_an_instance_keeps_what_its_group_says():
    config = group('profile: ["1", "MIG-3g.40gb"] rate_limiter { priority: 3 }')
    (one,) = placed(config, MIXED, "tensorrt").instances
    assert (one.name, one.ordinal, one.profiles, one.claim.priority) == ("m_0_0", 1, ("1",), 3)

import os

import msgspec
import pytest

from shoal.config.model import BrokenModel, InstanceSpec, ModelOptions, ModelSource, Override
from shoal.config.scheduling import RateLimitResource, ResourceClaim
from shoal.errors import ShoalError
from tests.config.repositories import ReadableRepository
from tests.support.configs import parameter

LABELLED = 'output { name: "y" data_type: TYPE_FP32 dims: [3] label_filename: "%s" }'
WARMED = """model_warmup { batch_size: 1
    inputs { key: "x" value { data_type: TYPE_FP32 dims: [2] input_data_file: "%s" } } }"""


class Model:
    """The folder of a model called `m`."""

    def __init__(self, root):
        self.root, self.folder = root, root / "m"

    def write(self, name, content=""):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)

    def read(self, config=None, override=None, **settings):
        if config is not None:
            self.write("config.pbtxt", config)
        return ReadableRepository([str(self.root)], **settings).read("m", override)

    def source(self, config=None, override=None, **settings):
        source = self.read(config, override, **settings)
        assert isinstance(source, ModelSource), source.reason
        return source

    def reason(self, config=None, override=None, **settings):
        broken = self.read(config, override, **settings)
        assert isinstance(broken, BrokenModel)
        assert str(self.root) not in broken.reason
        return broken.reason


@pytest.fixture
def model(tmp_path):
    model = Model(tmp_path / "repository")
    model.write("1/model.py")
    return model


def test_names_are_the_visible_folders_of_all_roots(tmp_path):
    for folder in ("one/b", "one/.git", "two/a", "two/b"):
        (tmp_path / folder / "1").mkdir(parents=True)
    (tmp_path / "one/README").touch()
    repository = ReadableRepository([str(tmp_path / "one"), str(tmp_path / "two")])
    assert repository.names() == ["a", "b"]
    assert "2 repositories have a model called 'b'" in repository.read("b").reason


def test_a_missing_root_is_an_error(tmp_path):
    with pytest.raises(ShoalError, match="nowhere: No such file"):
        ReadableRepository([str(tmp_path / "nowhere")]).names()


@pytest.mark.parametrize(
    "name", ["absent", "", ".", "..", "m/", "../repository/m", "m\0", "x" * 300]
)
def test_only_the_plain_name_of_a_folder_is_a_model(model, name):
    assert repr(name) in ReadableRepository([str(model.root)]).read(name).reason


def test_a_model_without_a_config_gets_tritons_defaults(model):
    source = model.source()
    assert (source.name, source.backend, source.directory) == ("m", "python", str(model.folder))
    assert source.instances == (InstanceSpec("m_0"),)
    assert source.warnings == ()
    assert source.config == {
        "name": "m",
        "platform": "",
        "backend": "python",
        "runtime": "",
        "version_policy": {"latest": {"num_versions": 1}},
        "max_batch_size": 0,
        "input": [],
        "output": [],
        "batch_input": [],
        "batch_output": [],
        "optimization": {
            "priority": "PRIORITY_DEFAULT",
            "input_pinned_memory": {"enable": True},
            "output_pinned_memory": {"enable": True},
            "gather_kernel_buffer_threshold": 0,
            "eager_batching": False,
        },
        "instance_group": [
            {
                "name": "m",
                "kind": "KIND_CPU",
                "count": 1,
                "gpus": [],
                "secondary_devices": [],
                "profile": [],
                "passive": False,
                "host_policy": "",
            }
        ],
        "default_model_filename": "model.py",
        "cc_model_filenames": {},
        "metric_tags": {},
        "parameters": {},
        "model_warmup": [],
    }
    assert model.source("").config == source.config


def test_without_auto_completion_the_config_is_required(model):
    assert "there is no config.pbtxt" in model.reason(auto_complete=False)


def test_two_reads_are_equal_and_survive_a_message(model):
    model.write("labels.txt", "a\n")
    source = model.source(LABELLED % "labels.txt" + parameter("shoal.traffic", "1=1"))
    assert model.source() == source
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(source), type=ModelSource) == source


ONNX = ("onnxruntime", "onnxruntime_onnx", "model.onnx")


@pytest.mark.parametrize(
    ("config", "file", "expected"),
    [
        ("", "model.onnx", ONNX),
        ('backend: "onnxruntime"', "model.onnx", ONNX),
        ('platform: "onnxruntime_onnx"', "model.onnx", ONNX),
        ('default_model_filename: "model.py"', "model.onnx", ("python", "", "model.py")),
        ('backend: "python" default_model_filename: "a.py"', "a.py", ("python", "", "a.py")),
        ('backend: "python" platform: "mine"', "x", ("python", "mine", "model.py")),
        ("", "model.plan", ("tensorrt", "tensorrt_plan", "model.plan")),
        ('platform: "pytorch_libtorch"', "x", ("pytorch", "pytorch_libtorch", "model.pt")),
        ('platform: "pytorch_libtorch"', "model.pt2", ("pytorch", "pytorch_libtorch", "model.pt2")),
        ('platform: "torch_aoti"', "model.pt", ("pytorch", "torch_aoti", "model.pt")),
        ('backend: "fil"', "x", ("fil", "", "")),
    ],
)
def test_backend_platform_and_file_imply_each_other(model, config, file, expected):
    model.write(f"1/{file}")
    found = model.source(config).config
    assert (found["backend"], found["platform"], found["default_model_filename"]) == expected


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ('\nname: "other"', "m/config.pbtxt:2:1: the model is called 'other', and its folder 'm'"),
        ("max_batchsize: 1", "m/config.pbtxt:1:1: unknown field 'max_batchsize'"),
        ('backend: "onnxruntime"', "model file missing: 1/model.onnx"),
        ('default_model_filename: "net.bin"', "cannot tell which backend"),
        ('platform: "python"', 'write backend: "python"'),
        ('platform: "onnxruntime_onx"', "did you mean 'onnxruntime_onnx'?"),
        ('backend: "onnxruntime" platform: "tensorrt_plan"', "does not run the platform"),
        ('platform: "ensemble"', "the ensemble has no steps"),
        ('input { name: "x" dims: [0] }', "m/config.pbtxt:1:26: input 'x' has a dimension of 0"),
        ("max_batch_size: 4 dynamic_batching { preferred_batch_size: [9] }", "9 is over"),
        ("version_policy { specific { versions: [7] } }", "selects no version"),
        ("instance_group { kind: KIND_CPU gpus: 0 }", "a group of KIND_CPU names GPUs"),
        ("instance_group [{ count: 1000 }, { count: 1000 }]", "at most 1024 instances"),
        ("instance_group { passive: true }", "every instance is passive"),
        (LABELLED % "absent.txt", "cannot read the labels in 'absent.txt'"),
        (WARMED % "absent", "warm-up file missing: warmup/absent"),
        ("#" * 2**20 + "\n", "limit of 1 MiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_model_says_why(model, config, reason):
    assert reason in model.reason(config)


def test_what_auto_completion_may_supply_is_not_yet_missed(model):
    model.source('input { name: "x" } dynamic_batching { preferred_batch_size: [2] }')


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("nowhere")])
def test_a_config_that_is_no_file_is_an_error(model, make):
    make(model.folder / "config.pbtxt")
    assert model.reason().startswith("m/config.pbtxt: cannot read the configuration")


@pytest.mark.parametrize(
    ("policy", "served"),
    [
        ("", [10]),
        ("version_policy { latest { num_versions: 2 } }", [2, 10]),
        ("version_policy { latest { num_versions: 4 } }", [1, 2, 10]),
        ("version_policy { all {} }", [1, 2, 10]),
        ("version_policy {}", [1, 2, 10]),
        ("version_policy { specific { versions: [10, 1] } }", [1, 10]),
    ],
)
def test_the_policy_selects_among_the_numbered_folders(model, policy, served):
    for folder in ("2", "10", "011", "12b", "-3", "9" * 19):
        model.write(f"{folder}/model.py")
    model.write("13")
    assert list(model.source(policy).fingerprints) == served


def test_a_specific_version_without_a_folder_is_a_warning(model):
    source = model.source("version_policy { specific { versions: [1, 7] } }")
    assert source.warnings == ("m/config.pbtxt:1:43: version 7 has no folder",)


def test_a_model_needs_a_version(model):
    (model.folder / "1").rename(model.folder / "v1")
    assert "has no version folder" in model.reason()


def test_a_named_config_replaces_the_default_where_it_exists(model):
    model.write("configs/big.pbtxt", "max_batch_size: 64")
    source = model.source("max_batch_size: 2", config_name="big")
    assert (source.config["max_batch_size"], source.origin.path) == (64, "m/configs/big.pbtxt")
    assert model.source(config_name="other").config["max_batch_size"] == 2


def test_instances_are_named_as_in_triton_but_never_alike(model):
    source = model.source("""instance_group [
        { count: 2 }, { passive: true }, { kind: KIND_MODEL }, { name: "g" }, { name: "g" } ]""")
    assert [(each.name, each.kind) for each in source.instances] == [
        ("m_0_0", "CPU"),
        ("m_0_1", "CPU"),
        ("m_2_0", "MODEL"),
        ("g_0", "CPU"),
        ("g_1", "CPU"),
    ]
    assert ["passive" in warning for warning in source.warnings] == [True]


@pytest.mark.parametrize(
    "data",
    [
        "café au lait\n\nbee\n\n\n".encode(),
        "café au lait\r\n\r\nbee".encode("utf-8-sig"),
        "café au lait\r\n\r\nbee\r\n".encode("utf-16"),
        "café au lait\r\rbee\r".encode("latin-1"),
    ],
)
def test_labels_are_the_lines_of_a_file_however_it_was_saved(model, data):
    model.write("labels.txt", data)
    assert model.source(LABELLED % "labels.txt").labels == {"y": ("café au lait", "", "bee")}


@pytest.mark.parametrize(
    "template", [LABELLED, WARMED, 'backend: "python" default_model_filename: "%s"']
)
@pytest.mark.parametrize("name", ["../../other", "a/../../../other", "/other", "a\\0b"])
def test_a_config_cannot_name_a_file_outside_the_models_folder(model, template, name):
    assert "is outside the model's folder" in model.reason(template % name)


def test_a_link_may_lead_out_of_the_folder_but_not_on_to_its_parent(model, tmp_path):
    (tmp_path / "store").mkdir()
    (tmp_path / "store/labels").write_text("bee")
    (tmp_path / "private").write_text("not a label")
    (model.folder / "link").symlink_to(tmp_path / "store")
    assert model.source(LABELLED % "link/labels").labels == {"y": ("bee",)}
    assert "outside the model's folder" in model.reason(LABELLED % "link/../private")


def test_a_warm_up_file_must_hold_a_row(model):
    model.write("warmup/raw", bytes(7))
    assert "warmup/raw has 7 bytes, and its input needs 8" in model.reason(WARMED % "raw")
    model.write("warmup/raw", bytes(8))
    assert model.source().warnings == ()


def test_shoal_parameters_become_options(model):
    model.write("2/model.py")
    config = (
        "version_policy { all {} }"
        + parameter("shoal.execution_timeout_ms", "0")
        + parameter("shoal.load_timeout_ms", "1500")
        + parameter("shoal.retry", "False")
        + parameter("shoal.reload", "stop_first")
        + parameter("shoal.traffic", "2=10, 1=90")
    )
    expected = ModelOptions(0, 1_500_000_000, False, True, ((1, 90), (2, 10)))
    assert model.source(config).options == expected


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("shoal.retries", "1", "did you mean 'shoal.retry'?"),
        ("shoal.retry", "maybe", 'use "true" or "false"'),
        ("shoal.reload", "", '"start_first" or "stop_first"'),
        ("shoal.execution_timeout_ms", "30s", "whole number of milliseconds"),
        ("shoal.load_timeout_ms", "-1", "whole number of milliseconds"),
        ("shoal.traffic", "1:90", '"1=90,2=10"'),
        ("shoal.traffic", "1=5,1=5", "only once"),
        ("shoal.traffic", "1=0", "above 0"),
    ],
)
def test_a_bad_shoal_parameter_is_an_error(model, key, value, reason):
    assert reason in model.reason(parameter(key, value))


def test_a_canary_whose_folder_has_gone_gets_no_share_and_a_warning(model):
    source = model.source("version_policy { all {} }" + parameter("shoal.traffic", "1=90,2=10"))
    assert source.options.traffic == ((1, 90),)
    assert "version 2, which has no folder" in source.warnings[0]


def test_a_share_for_a_version_that_the_policy_leaves_out_is_an_error(model):
    model.write("2/model.py")
    reason = model.reason(parameter("shoal.traffic", "1=90,2=10"))
    assert "version 1, which is not among those served: 2" in reason


def test_an_override_replaces_the_whole_config(model):
    source = model.source("not even valid", Override('{"maxBatchSize": 2}'))
    assert (source.config["max_batch_size"], source.backend) == (2, "python")


def test_a_fault_in_an_override_names_the_model_and_the_field(model):
    reason = model.reason(override=Override('{"input": [{"name": "x", "dims": [0]}]}'))
    assert reason.startswith("m (configuration in the load request): input 'x' has a dimension")
    assert "(at input[0].dims[0])" in reason
    assert "did you mean 'backend'?" in model.reason(override=Override('{"backnd": "python"}'))


def test_an_override_with_files_needs_nothing_in_the_repository(model, tmp_path):
    override = Override("{}", str(model.folder))
    source = ReadableRepository([str(tmp_path / "nowhere")]).read("uploaded", override)
    assert (source.name, source.directory) == ("uploaded", str(model.folder))


STATE = """sequence_batching { state {
    input_name: "i" output_name: "o" data_type: TYPE_FP32 dims: -1
    initial_state { name: "n" data_type: TYPE_FP32 dims: 2 data_file: "%s" } } }"""


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("absent", "3:60: state file missing: initial_state/absent"),
        ("short", "has 7 bytes, and its state needs 8"),
        ("../../elsewhere", "outside the model's folder"),
    ],
)
def test_an_initial_states_file_must_hold_the_state(model, name, reason):
    model.write("initial_state/whole", bytes(8))
    model.write("initial_state/short", bytes(7))
    assert model.source(STATE % "whole").warnings == ()
    assert reason in model.reason(STATE % name)


START = 'sequence_batching { control_input { name: "S" control { int32_false_true: [0, 1] } } }'


@pytest.mark.parametrize(
    ("config", "warning"),
    [
        ("dynamic_batching { default_priority_level: 1 }", "set priority_levels"),
        ("dynamic_batching { priority_queue_policy { key: 1 } }", "set priority_levels"),
        ("response_cache { enable: true } sequence_batching {}", "cannot be cached"),
        (
            "response_cache { enable: true } model_transaction_policy { decoupled: true }",
            "cannot be cached",
        ),
        (START + 'input { name: "S" }', "the server supplies 'S'"),
        ('sequence_batching { control_input { name: "S" } }', "has no 'control'"),
        (
            "sequence_batching { iterative_sequence: true direct { minimum_slot_utilization: 1 } }",
            "no slots",
        ),
    ],
)
def test_a_scheduling_field_without_effect_is_a_warning(model, config, warning):
    (given,) = model.source(config).warnings
    assert warning in given


def test_a_control_in_a_warm_up_sample_is_no_warning(model):
    sample = """input { name: "x" } model_warmup { batch_size: 1
        inputs { key: "S" value { data_type: TYPE_INT32 dims: 1 zero_data: true } } }"""
    assert model.source(START + sample).warnings == ()


def limited(*resources, priority=0):
    listed = " ".join(f"resources {{ {each} }}" for each in resources)
    return f"instance_group {{ rate_limiter {{ {listed} priority: {priority} }} }}\n"


def test_each_instance_has_its_groups_claim(model):
    first = limited('name: "a" count: 2', 'name: "b"', 'name: "c" count: 1 global: true')
    source = model.source(first + limited(priority=3) + "instance_group {}")
    assert [instance.claim for instance in source.instances] == [
        ResourceClaim((RateLimitResource("a", 2), RateLimitResource("c", 1, is_global=True))),
        ResourceClaim(priority=3),
        ResourceClaim(),
    ]


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (limited('name: "a" count: 1', 'name: "a" count: 2'), "'a' is listed twice"),
        (limited('name: "a"') + limited('name: "a" global: true'), "global in one place"),
    ],
)
def test_a_resource_has_one_count_and_one_scope(model, config, reason):
    assert reason in model.reason(config)


@pytest.mark.parametrize(
    ("key", "text", "options"),
    [
        ("shoal.latency_target_ms", "2.5", {"latency_target_ns": 2_500_000}),
        ("shoal.latency_target_ms", "0", {}),
        ("shoal.latency_target_ms", "0.0000000001", {"latency_target_ns": 1}),
        ("shoal.idle_unload_secs", " .3 ", {"idle_unload_ns": 300_000_000}),
        ("shoal.idle_unload_secs", "9" * 12, {"idle_unload_ns": 10**18}),
        ("shoal.sequence_drain_ms", "20", {"sequence_drain_ns": 20_000_000}),
    ],
)
def test_times_for_the_scheduler_change_without_a_restart(model, key, text, options):
    before, after = model.source(""), model.source(parameter(key, text))
    assert after.options == ModelOptions(**options)
    assert after.fingerprints == before.fingerprints


@pytest.mark.parametrize("text", ["", "-1", "5ms", "1,5", "inf", "."])
def test_a_time_is_a_plain_number(model, text):
    assert "give a number of seconds" in model.reason(parameter("shoal.idle_unload_secs", text))


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("shoal.split_oversized", "true"),
        ("shoal.pad_inputs", "x=1"),
        ("shoal.pad_axis", "2"),
        ("shoal.trim_outputs", "y"),
        ("shoal.length_buckets", "8"),
    ],
)
def test_splitting_and_padding_change_only_with_a_restart(model, key, text):
    padded = parameter("shoal.pad_inputs", "x=0")
    before, after = model.source(padded), model.source(padded + parameter(key, text))
    assert after.fingerprints != before.fingerprints
    assert f"did you mean {key!r}" in model.reason(parameter(key[:-1], text))

import pytest

from shoal.config.pbtxt.parse import parse_text
from shoal.config.pbtxt.schema import field_paths
from shoal.config.sections.support import IGNORED, REFUSED, ignored_fields, refuse_unsupported
from shoal.errors import ConfigError

HONOURED = """
    name backend version_policy max_batch_size default_model_filename parameters model_warmup
    input.name input.data_type input.format input.dims input.reshape input.optional
    output.name output.data_type output.dims output.reshape output.label_filename
    instance_group.name instance_group.count platform model_transaction_policy
    ensemble_scheduling.max_inflight_requests ensemble_scheduling.step.model_name
    ensemble_scheduling.step.model_version
    ensemble_scheduling.step.input_map ensemble_scheduling.step.output_map
    optimization.input_pinned_memory optimization.output_pinned_memory
    input.allow_ragged_batch batch_input batch_output response_cache.enable
    dynamic_batching.preferred_batch_size dynamic_batching.max_queue_delay_microseconds
    dynamic_batching.preserve_ordering dynamic_batching.priority_levels
    dynamic_batching.default_priority_level dynamic_batching.priority_queue_policy
    dynamic_batching.default_queue_policy.timeout_action
    dynamic_batching.default_queue_policy.default_timeout_microseconds
    dynamic_batching.default_queue_policy.allow_timeout_override
    dynamic_batching.default_queue_policy.max_queue_size
    instance_group.rate_limiter sequence_batching.direct sequence_batching.oldest
    sequence_batching.max_sequence_idle_microseconds sequence_batching.iterative_sequence
    sequence_batching.control_input sequence_batching.state.input_name
    sequence_batching.state.output_name sequence_batching.state.data_type
    sequence_batching.state.dims sequence_batching.state.initial_state
    instance_group.kind instance_group.gpus instance_group.profile instance_group.host_policy
    metric_tags model_metrics
    cc_model_filenames
"""


def config_of(text, backend="python"):
    return parse_text(f'backend: "{backend}" {text}')


def test_every_field_of_the_schema_is_honoured_or_in_the_table():
    gaps = {gap.field.replace(".*", "") for gap in (*REFUSED, *IGNORED)}
    known = {tuple(field.split(".")) for field in (*HONOURED.split(), *gaps)}
    paths = set(field_paths())
    leaves = paths - {path[:-1] for path in paths}
    assert [leaf for leaf in leaves if not any(leaf[: len(each)] == each for each in known)] == []
    assert known <= paths


@pytest.mark.parametrize(
    ("text", "field"),
    [
        ("output [{}, { is_shape_tensor: true }]", ("output", 1, "is_shape_tensor")),
        ("input { is_non_linear_format_io: true }", ("input", 0, "is_non_linear_format_io")),
        ("model_repository_agents { agents {} }", ("model_repository_agents", "agents")),
        ('runtime: "libtriton_other.so"', ("runtime",)),
    ],
)
def test_what_would_change_results_is_refused(text, field):
    with pytest.raises(ConfigError) as caught:
        refuse_unsupported(config_of(text))
    assert caught.value.field == field


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("sequence_batching { state { use_growable_memory: true } }", "use_growable_memory"),
        (
            "sequence_batching { state { use_same_buffer_for_input_output: true } }",
            "use_same_buffer_for_input_output",
        ),
        ("optimization { cuda { graphs: true } }", "cuda"),
        ("optimization { eager_batching: true }", "eager_batching"),
    ],
)
def test_what_only_tunes_speed_is_a_warning(text, name):
    refuse_unsupported(config_of(text))
    assert [warning.field[-1] for warning in ignored_fields(config_of(text))] == [name]


def test_a_feature_that_is_switched_off_is_not_reported():
    config = config_of("""
        response_cache { enable: false } model_transaction_policy { decoupled: false }
        optimization { cuda { graphs: false } execution_accelerators {} }
        dynamic_batching { default_queue_policy { timeout_action: REJECT } }
        model_repository_agents {} runtime: "libtriton_python.so"
    """)
    refuse_unsupported(config)
    assert list(ignored_fields(config)) == []


@pytest.mark.parametrize("backend", ["python", "onnxruntime", "other"])
@pytest.mark.parametrize(
    "text",
    [
        "input { allow_ragged_batch: true } batch_input {} batch_output {}",
        "sequence_batching { direct { minimum_slot_utilization: 1 } state {} control_input {} }",
        "sequence_batching { oldest { preserve_ordering: true } }",
        "dynamic_batching { priority_levels: 2 preserve_ordering: true }",
        "dynamic_batching { default_queue_policy { timeout_action: DELAY } }",
        "response_cache { enable: true } instance_group { rate_limiter { priority: 1 } }",
    ],
)
def test_scheduling_is_honoured_for_every_backend(text, backend):
    refuse_unsupported(config_of(text, backend))
    assert list(ignored_fields(config_of(text, backend))) == []


def test_some_fields_belong_to_one_backend():
    level = "optimization { graph { level: 1 } }"
    assert len(list(ignored_fields(config_of(level, "python")))) == 1
    assert list(ignored_fields(config_of(level, "onnxruntime"))) == []


@pytest.mark.parametrize(
    ("text", "backend"),
    [
        ("optimization { cuda { graphs: true } }", "tensorrt"),
        ("optimization { priority: PRIORITY_MAX }", "tensorrt"),
        ("optimization { execution_accelerators { gpu_execution_accelerator {} } }", "onnxruntime"),
    ],
)
def test_a_setting_for_gpus_is_a_warning_in_the_backends_that_lack_it(text, backend):
    assert len(list(ignored_fields(config_of(text, "pytorch")))) == 1
    assert list(ignored_fields(config_of(text, backend))) == []

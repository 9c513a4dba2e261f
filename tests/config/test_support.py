import pytest

from shoal.config.errors import ConfigError
from shoal.config.pbtxt import parse_text
from shoal.config.schema import field_paths
from shoal.config.support import IGNORED, REFUSED, ignored_fields, refuse_unsupported

HONOURED = """
    name backend version_policy max_batch_size default_model_filename parameters model_warmup
    input.name input.data_type input.format input.dims input.reshape input.optional
    output.name output.data_type output.dims output.reshape output.label_filename
    instance_group.name instance_group.count platform model_transaction_policy
    ensemble_scheduling.max_inflight_requests ensemble_scheduling.step.model_name
    ensemble_scheduling.step.model_version
    ensemble_scheduling.step.input_map ensemble_scheduling.step.output_map
    optimization.input_pinned_memory optimization.output_pinned_memory
    dynamic_batching.preferred_batch_size dynamic_batching.max_queue_delay_microseconds
    dynamic_batching.default_queue_policy.default_timeout_microseconds
    dynamic_batching.default_queue_policy.allow_timeout_override
    dynamic_batching.default_queue_policy.max_queue_size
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
        ("sequence_batching {}", ("sequence_batching",)),
        ("sequence_batching { iterative_sequence: true state {} }", ("sequence_batching",)),
        ("sequence_batching { iterative_sequence: true control_input {} }", ("sequence_batching",)),
        ("batch_input {}", ("batch_input",)),
        ("output [{}, { is_shape_tensor: true }]", ("output", 1, "is_shape_tensor")),
        ("instance_group { kind: KIND_GPU }", ("instance_group", 0, "kind")),
        ("instance_group { gpus: [0] }", ("instance_group", 0, "gpus")),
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
        ("dynamic_batching { priority_levels: 2 }", "priority_levels"),
        ("dynamic_batching { preserve_ordering: true }", "preserve_ordering"),
        ("dynamic_batching { default_queue_policy { timeout_action: DELAY } }", "timeout_action"),
        ("response_cache { enable: true }", "enable"),
        ("instance_group { rate_limiter { priority: 1 } }", "rate_limiter"),
        ("optimization { cuda { graphs: true } }", "cuda"),
        ('metric_tags { key: "team" value: "a" }', "metric_tags"),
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


def test_some_fields_belong_to_one_backend():
    ragged, level = "input { allow_ragged_batch: true }", "optimization { graph { level: 1 } }"
    refuse_unsupported(config_of(ragged, "python"))
    with pytest.raises(ConfigError, match="only Python models"):
        refuse_unsupported(config_of(ragged, "onnxruntime"))
    assert len(list(ignored_fields(config_of(level, "python")))) == 1
    assert list(ignored_fields(config_of(level, "onnxruntime"))) == []

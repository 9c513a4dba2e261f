import pytest

from shoal.config.model import ModelOptions
from shoal.config.scheduling import Batching, QueuePolicy
from shoal.config.sections.batching import batching_warnings
from shoal.config.sections.spec import build_spec
from tests.support.configs import config_of, fault_of, spec_of

DYNAMIC = "dynamic_batching"
DELAY = "timeout_action: DELAY default_timeout_microseconds: 5"
LAST = 2**64 - 1


def levels(count, default=1):
    return f"priority_levels: {count} default_priority_level: {default} "


def policy(level, fields=""):
    return f"priority_queue_policy {{ key: {level} value {{ {fields} }} }} "


@pytest.mark.parametrize(
    ("section", "expected"),
    [
        (levels(3, 2), {"levels": 3, "default_level": 2}),
        (
            levels(LAST, LAST) + policy(LAST, DELAY) + policy(1, "max_queue_size: 2"),
            {
                "levels": LAST,
                "default_level": LAST,
                "level_policies": {1: QueuePolicy(2), LAST: QueuePolicy(0, 5000, delays=True)},
            },
        ),
        (levels(0, 2) + policy(1, DELAY), {}),
        (
            levels(1) + "preserve_ordering: true",
            {"levels": 1, "default_level": 1, "preserve_ordering": True},
        ),
        (
            "preserve_ordering: true default_queue_policy { timeout_action: DELAY }",
            {"preserve_ordering": True, "policy": QueuePolicy(delays=True)},
        ),
        (
            f"default_queue_policy {{ {DELAY} allow_timeout_override: true }}",
            {"policy": QueuePolicy(0, 5000, allow_timeout_override=True, delays=True)},
        ),
    ],
)
def test_priorities_and_policies(section, expected):
    spec = spec_of(f"max_batch_size: 8 dynamic_batching {{ {section} }}")
    assert spec.batching == Batching((8,), **expected)


@pytest.mark.parametrize(
    ("section", "field", "message"),
    [
        (levels(2, 0), ("default_priority_level",), "is not set"),
        (levels(2, 3), ("default_priority_level",), "is 3"),
        (levels(2) + policy(0), ("priority_queue_policy", "0"), "no such level"),
        (levels(2) + policy(3), ("priority_queue_policy", "3"), "no such level"),
        (levels(2) + "preserve_ordering: true", ("priority_levels",), "priorities change"),
        (
            f"preserve_ordering: true default_queue_policy {{ {DELAY} }}",
            ("default_queue_policy", "timeout_action"),
            "DELAY changes",
        ),
        (
            levels(1) + policy(1, DELAY) + "preserve_ordering: true",
            ("priority_queue_policy", "1", "timeout_action"),
            "DELAY changes",
        ),
    ],
)
def test_a_fault_names_its_field(section, field, message):
    fault = fault_of(f"dynamic_batching {{ {section} }}")
    assert fault.field == (DYNAMIC, *field)
    assert message in fault.message


def test_a_models_own_code_may_add_a_partial_policy():
    section = {"priority_levels": 2, "default_priority_level": 2}
    section["priority_queue_policy"] = {1: {"max_queue_size": 4}}
    spec = build_spec(config_of("") | {DYNAMIC: section}, {})
    assert spec.batching.level_policies == {1: QueuePolicy(4)}


@pytest.mark.parametrize(
    ("delay_us", "target_ms", "warns"),
    [(5000, 5, True), (9000, 5, True), (4999, 5, False), (5000, 0, False)],
)
def test_a_delay_that_outlasts_the_latency_target_is_a_warning(delay_us, target_ms, warns):
    delay = "max_queue_delay_microseconds"
    config = config_of(f"max_batch_size: 4 dynamic_batching {{ {delay}: {delay_us} }}")
    warnings = batching_warnings(config, ModelOptions(latency_target_ns=target_ms * 1_000_000))
    assert [each.field for each in warnings] == [(DYNAMIC, delay)] * warns

"""`--metrics-config`, and what a model's configuration says of its metrics."""

import pytest

from shoal.config.server.flags import read_settings
from shoal.config.server.metrics import (
    FIRST_RESPONSE,
    MetricsConfig,
    first_response_bounds_ms,
    metric_doubts,
    metrics_config,
    tag_labels,
)
from shoal.errors import ShoalError
from tests.support.configs import config_of

DEFAULT_MS = (100, 500, 2000, 5000)


def read(*entries):
    settings, notices = read_settings([f"--metrics-config={entry}" for entry in entries], {})
    return metrics_config(settings.metrics_config), notices


def test_the_last_mention_of_each_key_wins():
    entries = "summary_latencies=false", "counter_latencies=off", "summary_latencies=true"
    config, notices = read(*entries, "summary_quantiles=0.1:0.05,0.7:0.01,0.1:0")
    assert (config, notices) == (MetricsConfig(False, False, True, (0.1, 0.7)), [])


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [
        ("summary_latencies", "expected KEY=VALUE"),
        ("summary_latencies=", "expected KEY=VALUE"),
        ("group,summary_latencies=true", "expected KEY=VALUE"),
        ("histogram_latencies=maybe", "histogram_latencies: "),
        ("summary_quantiles=0.5", "QUANTILE:ERROR"),
        ("summary_quantiles=50:1", "QUANTILE:ERROR"),
        ("summary_quantiles=nan:0", "QUANTILE:ERROR"),
        ("summary_quantiles=a:b", "QUANTILE:ERROR"),
        ("summary_quantiles=" + "0.5:0," * 33, "at most 32"),
    ],
)
def test_a_bad_value_is_refused(entry, complaint):
    with pytest.raises(ShoalError, match=f"--metrics-config.*{complaint}"):
        read(entry)


@pytest.mark.parametrize(
    ("entry", "text"),
    [("summary_latency=true", "the keys are"), ("summary_quantiles=0.5:0", "it needs summary_lat")],
)
def test_a_key_without_effect_gets_a_notice(entry, text):
    _, (notice,) = read(entry)
    assert text in notice


def test_a_tag_that_cannot_name_a_label_is_left_out_with_a_warning():
    tags = ("z", "1a", "a-b", "_x", 'q\\"')
    config = config_of("".join(f'metric_tags {{ key: "{key}" value: "v" }}' for key in tags))
    assert tag_labels(config) == (("_1a", "v"), ("_z", "v"))
    assert sorted(doubt.field[1] for doubt in metric_doubts(config)) == ["_x", "a-b", 'q"']


@pytest.mark.parametrize(
    ("family", "buckets", "bounds_ms", "doubts"),
    [
        (FIRST_RESPONSE, [-1, 0, 2.5], (-1, 0, 2.5), 0),
        (FIRST_RESPONSE, [], (), 0),
        (FIRST_RESPONSE, [2, 2], DEFAULT_MS, 1),
        (FIRST_RESPONSE, [1, float("inf")], DEFAULT_MS, 1),
        (FIRST_RESPONSE, [float("nan")], DEFAULT_MS, 1),
        (FIRST_RESPONSE, list(range(257)), DEFAULT_MS, 1),
        ("nv_other", [1], DEFAULT_MS, 1),
    ],
)
def test_a_model_chooses_the_buckets_of_its_first_responses(family, buckets, bounds_ms, doubts):
    config = config_of(f"""model_metrics {{ metric_control {{
        metric_identifier {{ family: "{family}" }}
        histogram_options {{ buckets: {buckets} }} }} }}""")
    assert first_response_bounds_ms(config) == bounds_ms
    assert len(list(metric_doubts(config))) == doubts

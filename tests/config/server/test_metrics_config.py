"""`--metrics-config`: which latency metrics are served."""

import pytest

from shoal.config.server.flags import read_settings
from shoal.config.server.metrics import MetricsConfig, metrics_config
from shoal.errors import ShoalError


def read(*entries):
    settings, notices = read_settings([f"--metrics-config={entry}" for entry in entries], {})
    return metrics_config(settings.metrics_config), notices


def test_the_last_mention_of_each_key_wins():
    entries = "summary_latencies=false", "counter_latencies=off", "summary_latencies=true"
    config, notices = read(*entries, "summary_quantiles=0.1:0.05,0.7:0.01,0.1:0")
    assert (config, notices) == (MetricsConfig(False, False, True, (0.1, 0.7)), [])


@pytest.mark.parametrize(
    ("entry", "message"),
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
def test_a_bad_value_is_refused(entry, message):
    with pytest.raises(ShoalError, match=f"--metrics-config.*{message}"):
        read(entry)


@pytest.mark.parametrize(
    ("entry", "text"),
    [("summary_latency=true", "the keys are"), ("summary_quantiles=0.5:0", "it needs summary_lat")],
)
def test_a_key_without_effect_gets_a_notice(entry, text):
    _, (notice,) = read(entry)
    assert text in notice

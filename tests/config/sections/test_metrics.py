"""What a model's configuration says about its metrics."""

import pytest

from shoal.config.sections.metrics import (
    FIRST_RESPONSE,
    first_response_bounds_ms,
    metric_warnings,
    tag_labels,
)
from tests.support.configs import config_of

DEFAULT_MS = (100, 500, 2000, 5000)


def test_a_tag_that_cannot_name_a_label_is_left_out_with_a_warning():
    tags = ("z", "1a", "a-b", "_x", 'q\\"')
    config = config_of("".join(f'metric_tags {{ key: "{key}" value: "v" }}' for key in tags))
    assert tag_labels(config) == (("_1a", "v"), ("_z", "v"))
    assert sorted(warning.field[1] for warning in metric_warnings(config)) == ["_x", "a-b", 'q"']


@pytest.mark.parametrize(
    ("family", "buckets", "bounds_ms", "warning_count"),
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
def test_a_model_chooses_the_buckets_of_its_first_responses(
    family, buckets, bounds_ms, warning_count
):
    config = config_of(f"""model_metrics {{ metric_control {{
        metric_identifier {{ family: "{family}" }}
        histogram_options {{ buckets: {buckets} }} }} }}""")
    assert first_response_bounds_ms(config) == bounds_ms
    assert len(list(metric_warnings(config))) == warning_count

"""`--trace-config`, the older flags and the OTEL_BSP_* variables."""

import pytest

from shoal.config.server.flags import read_settings
from shoal.config.server.tracing import TraceRule, tracing_of
from shoal.errors import ShoalError

ON = "mode=opentelemetry level=TIMESTAMPS"


def read(text, **environ):
    """Words that are not flags are values of `--trace-config`."""
    flags = [word if word[0] == "-" else f"--trace-config={word}" for word in text.split()]
    settings, notices = read_settings(flags, environ)
    return tracing_of(settings, environ), notices


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        ("", TraceRule(0, 1000, -1, 0)),
        ("level=timestamps level=TENSORS rate=0 count=7", TraceRule(3, 0, 7)),
        ("level=OFF level=TIMESTAMPS", TraceRule(0)),
        ("--trace-level=MAX --trace-rate=2 --trace-count=3", TraceRule(1, 2, 3)),
        ("rate=4 rate=5 --trace-rate=2 --trace-log-frequency=6", TraceRule(0, 5, -1, 6)),
        ("triton,log-frequency=50", TraceRule(log_frequency=50)),
    ],
)
def test_the_flags_make_one_rule(text, rule):
    assert read(text)[0].rule == rule


@pytest.mark.parametrize(
    ("given", "url"),
    [
        ("h:1", "http://h:1/v1/traces"),
        ("h:1/a?b=c,d", "http://h:1/a?b=c,d"),
        ("https://h/", "https://h/"),
    ],
)
def test_an_address_is_completed(given, url):
    assert read(f"{ON} OpenTelemetry,url={given}")[0].url == url


def test_a_flag_beats_a_variable_which_beats_the_default():
    variables = {"OTEL_BSP_SCHEDULE_DELAY": "1", "OTEL_BSP_MAX_QUEUE_SIZE": "2"}
    tracing, notices = read(f"{ON} opentelemetry,bsp_max_queue_size=3", **variables)
    assert (list(tracing.batching.values()), notices) == ([3, 1, 512], [])
    with pytest.raises(ShoalError, match="OTEL_BSP_SCHEDULE_DELAY: expected a whole number"):
        read(ON, OTEL_BSP_SCHEDULE_DELAY="soon")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rate", "expected KEY=VALUE"),
        (",rate=1", "expected KEY=VALUE"),
        ("rate=", "expected KEY=VALUE"),
        ("rate=-1", "rate: expected a whole number"),
        ("count=-2", "count: expected a whole number"),
        ("mode=zipkin", "one of triton, opentelemetry"),
        ("zipkin,url=a", "one of triton, opentelemetry"),
        ("level=ALL", "one of OFF"),
        ("opentelemetry,url=grpc://h:1", "OTLP/HTTP address"),
        ("opentelemetry,url=h:port", "OTLP/HTTP address"),
        ("opentelemetry,resource=a", "service.name=search"),
        ("opentelemetry,bsp_max_queue_size=0", "from 1"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(ShoalError, match=f"--trace-config.*{message}"):
        read(text)


@pytest.mark.parametrize(
    ("text", "notice"),
    [
        ("triton,file=a level=TIMESTAMPS", "only by OpenTelemetry"),
        ("--trace-file=a", "only by OpenTelemetry"),
        ("opentelemetry,url=h", "mode=opentelemetry"),
        ("mode=opentelemetry", "until a level is set"),
        (f"{ON} level=TENSORS", "only times"),
        (f"{ON} --trace-file=a", "file has no effect"),
        (f"{ON} opentelemetry,token=hunter2", "opentelemetry,token has no effect"),
    ],
)
def test_what_has_no_effect_gets_a_notice(text, notice):
    (found,) = read(text)[1]
    assert notice in found
    assert "hunter2" not in found

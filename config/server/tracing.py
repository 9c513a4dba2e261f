"""Combines `--trace-config`, the older `--trace-*` flags and OTEL variables into a `Tracing`."""

from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import Final

from msgspec import Struct

from shoal.config.server.options import integer
from shoal.config.server.settings import Settings
from shoal.config.server.trace_flags import (
    LEVELS,
    OPENTELEMETRY,
    SPAN_BATCHING_DEFAULTS,
    TRACE_KEYS,
    TRITON,
)
from shoal.errors import Code, ShoalError

ONLY_OPENTELEMETRY: Final = (
    "Shoal writes traces only by OpenTelemetry, and no trace file; "
    "start it with --trace-config mode=opentelemetry"
)


class TraceRule(Struct, frozen=True):
    """Which requests are traced: the settings that can change while the server runs."""

    level: int = 0  # A sum of the bits in `trace_flags.LEVELS`. 0 means that tracing is off.
    rate: int = 1000  # One request in this many is traced.
    count: int = -1  # How many more requests to trace. -1 means no limit.
    log_frequency: int = 0  # Has no effect. The trace API only reports it back.


class Tracing(Struct, frozen=True):
    """The tracing settings that the server starts with."""

    mode: str = TRITON
    rule: TraceRule = TraceRule()
    file: str = ""  # Has no effect. The trace API only reports it back.
    url: str = ""  # Empty leaves it to the OTEL_EXPORTER_OTLP_* variables.
    resources: tuple[str, ...] = ()  # Each is KEY=VALUE.
    batching: dict[str, int] = {}  # The values for the keys of `SPAN_BATCHING_DEFAULTS`.


def _by_key(settings: Settings) -> dict[str, list[str]]:
    values: dict[str, list[str]] = {}
    for entry in settings.trace_config:
        key, _, value = entry.partition("=")
        values.setdefault(key, []).append(value)
    return values


def tracing_of(settings: Settings, environ: Mapping[str, str]) -> Tracing:
    """`--trace-config` wins over the older flags and over the variables. Raises `ShoalError`."""
    values = _by_key(settings)
    last = {key: given[-1] for key, given in values.items()}
    levels = {*settings.trace_level, *values.get("level", ())}
    rule = TraceRule(
        0 if "OFF" in levels else sum(LEVELS[level] for level in levels),
        int(last.get("rate", settings.trace_rate)),
        int(last.get("count", settings.trace_count)),
        int(last.get("triton,log-frequency", settings.trace_log_frequency)),
    )
    if last.get("mode") != OPENTELEMETRY:
        return Tracing(TRITON, rule, last.get("triton,file", settings.trace_file))
    batching = {}
    for name, default in SPAN_BATCHING_DEFAULTS.items():
        variable = f"OTEL_{name.upper()}"
        text = last.get(f"opentelemetry,{name}") or environ.get(variable, "").strip()
        try:
            batching[name] = int(str(integer(1).read(text or str(default))))
        except ShoalError as error:
            raise ShoalError(f"{variable}: {error.message}") from None
    resources = tuple(values.get("opentelemetry,resource", ()))
    return Tracing(OPENTELEMETRY, rule, "", last.get("opentelemetry,url", ""), resources, batching)


def trace_notices(settings: Settings, environ: Mapping[str, str]) -> Iterator[str]:
    """Yield a line for each trace setting that was given but has no effect."""
    tracing, values = tracing_of(settings, environ), _by_key(settings)
    for key in values:
        if key not in TRACE_KEYS:
            yield f"--trace-config {key} has no effect: Shoal has no such setting"
    if tracing.mode == TRITON:
        for_other_mode = any(key.startswith(OPENTELEMETRY) for key in values)
        if tracing.rule.level or tracing.file or for_other_mode or "mode" in values:
            yield f"no request is traced: {ONLY_OPENTELEMETRY}"
        return
    if settings.trace_file or "triton,file" in values:
        yield "the trace file has no effect: traces are sent by OpenTelemetry"
    if not tracing.rule.level:
        yield "no request is traced until a level is set, as by --trace-config level=TIMESTAMPS"
    elif tracing.rule.level & LEVELS["TENSORS"]:
        yield "the trace level TENSORS records only times, as TIMESTAMPS does"


def require_exporter(settings: Settings) -> None:
    """Raise `ShoalError` if the settings need OpenTelemetry and it is not installed."""
    if tracing_of(settings, {}).mode != OPENTELEMETRY:
        return
    try:
        if find_spec("opentelemetry.sdk") and find_spec("opentelemetry.exporter.otlp.proto.http"):
            return
    except ImportError:
        pass
    raise ShoalError(
        "--trace-config mode=opentelemetry needs OpenTelemetry: "
        "pip install '/path/to/shoal[opentelemetry]'",
        Code.UNSUPPORTED,
    )

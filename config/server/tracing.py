"""What `--trace-config` and the older `--trace-*` flags say."""

import re
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Final
from urllib.parse import urlsplit

from msgspec import Struct

from shoal.config.server.options import TEXT, Kind, integer, matching, one_of
from shoal.errors import Code, ShoalError

if TYPE_CHECKING:
    from shoal.config.server.settings import Settings

TRITON: Final = "triton"
OPENTELEMETRY: Final = "opentelemetry"
LEVELS: Final = {"TIMESTAMPS": 1, "TENSORS": 2}  # The bits of `TraceRule.level`.
ONLY_OPENTELEMETRY: Final = (
    "Shoal writes traces only by OpenTelemetry, and no trace file; "
    "start it with --trace-config mode=opentelemetry"
)

_MODE: Final = one_of(TRITON, OPENTELEMETRY)
_OLD_LEVELS: Final = {"FALSE": "OFF", **dict.fromkeys(("MIN", "MAX", "ON", "TRUE"), "TIMESTAMPS")}
_BATCHING: Final = {
    "bsp_max_queue_size": 2048,
    "bsp_schedule_delay": 5000,
    "bsp_max_export_batch_size": 512,
}


class TraceRule(Struct, frozen=True):
    """Which requests are traced: the settings that can change while the server runs."""

    level: int = 0
    rate: int = 1000
    count: int = -1  # How many more. -1 is no limit.
    log_frequency: int = 0  # Only ever read back.


class Tracing(Struct, frozen=True):
    mode: str = TRITON
    rule: TraceRule = TraceRule()
    file: str = ""
    url: str = ""  # Empty leaves it to the OTEL_EXPORTER_OTLP_* variables.
    resources: tuple[str, ...] = ()  # Each is KEY=VALUE.
    batching: dict[str, int] = {}  # By the names of the settings.


def _read_level(text: str) -> object:
    return one_of("OFF", *LEVELS).read(_OLD_LEVELS.get(text.upper(), text))


def _read_url(text: str) -> str:
    url = text if "://" in text else f"http://{text}"
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url if parts.path else parts._replace(path="/v1/traces").geturl()
    except ValueError:
        pass
    raise ShoalError("expected an OTLP/HTTP address such as http://collector:4318/v1/traces")


TRACE_LEVEL: Final = Kind("OFF|TIMESTAMPS|TENSORS", _read_level, is_text=True)
_KEYS: Final = {
    "mode": _MODE,
    "level": TRACE_LEVEL,
    "rate": integer(),
    "count": integer(-1),
    "triton,file": TEXT,
    "triton,log-frequency": integer(),
    "opentelemetry,url": Kind("URL", _read_url),
    "opentelemetry,resource": matching("", r"[^=]+=.*", "KEY=VALUE, such as service.name=search"),
    **{f"opentelemetry,{name}": integer(1) for name in _BATCHING},
}


def _read_setting(text: str) -> str:
    if not (match := re.fullmatch(r"(?:([^,=]+),)?([^,=]+)=(.+)", text, re.DOTALL)):
        raise ShoalError("expected KEY=VALUE or MODE,KEY=VALUE, such as mode=opentelemetry")
    key = f"{_MODE.read(match[1])},{match[2]}" if match[1] else match[2]
    try:
        # Nothing reads the value of an unknown key, and it may be a password.
        return f"{key}={_KEYS[key].read(match[3]) if key in _KEYS else '...'}"
    except ShoalError as error:
        raise ShoalError(f"{key}: {error.message}") from None


TRACE_SETTING: Final = Kind("[MODE,]KEY=VALUE", _read_setting, is_text=True)


def _by_key(settings: "Settings") -> dict[str, list[str]]:
    values: dict[str, list[str]] = {}
    for entry in settings.trace_config:
        key, _, value = entry.partition("=")
        values.setdefault(key, []).append(value)
    return values


def tracing_of(settings: "Settings", environ: Mapping[str, str]) -> Tracing:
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
    for name, default in _BATCHING.items():
        variable = f"OTEL_{name.upper()}"
        text = last.get(f"opentelemetry,{name}") or environ.get(variable, "").strip()
        try:
            batching[name] = int(str(integer(1).read(text or str(default))))
        except ShoalError as error:
            raise ShoalError(f"{variable}: {error.message}") from None
    resources = tuple(values.get("opentelemetry,resource", ()))
    return Tracing(OPENTELEMETRY, rule, "", last.get("opentelemetry,url", ""), resources, batching)


def trace_notices(settings: "Settings", environ: Mapping[str, str]) -> Iterator[str]:
    tracing, values = tracing_of(settings, environ), _by_key(settings)
    for key in values:
        if key not in _KEYS:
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


def require_exporter(settings: "Settings") -> None:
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

"""The syntax of `--trace-config` and `--trace-level`. `tracing.py` combines their values."""

import re
from typing import Final
from urllib.parse import urlsplit

from shoal.config.server.options import TEXT, ValueKind, integer, matching, one_of
from shoal.errors import ShoalError

TRITON: Final = "triton"
OPENTELEMETRY: Final = "opentelemetry"
LEVELS: Final = {"TIMESTAMPS": 1, "TENSORS": 2}  # The bits of `TraceRule.level`.

_MODE: Final = one_of(TRITON, OPENTELEMETRY)
# Spellings from earlier releases of Triton.
_OLD_LEVELS: Final = {"FALSE": "OFF", **dict.fromkeys(("MIN", "MAX", "ON", "TRUE"), "TIMESTAMPS")}
# The settings of OpenTelemetry's batch span processor ("bsp").
SPAN_BATCHING_DEFAULTS: Final = {
    "bsp_max_queue_size": 2048,
    "bsp_schedule_delay": 5000,
    "bsp_max_export_batch_size": 512,
}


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


TRACE_LEVEL: Final = ValueKind("OFF|TIMESTAMPS|TENSORS", _read_level, is_text=True)
# The kind of value that each key of `--trace-config` takes.
TRACE_KEYS: Final = {
    "mode": _MODE,
    "level": TRACE_LEVEL,
    "rate": integer(),
    "count": integer(-1),
    "triton,file": TEXT,
    "triton,log-frequency": integer(),
    "opentelemetry,url": ValueKind("URL", _read_url),
    "opentelemetry,resource": matching("", r"[^=]+=.*", "KEY=VALUE, such as service.name=search"),
    **{f"opentelemetry,{name}": integer(1) for name in SPAN_BATCHING_DEFAULTS},
}


def _read_setting(text: str) -> str:
    if not (match := re.fullmatch(r"(?:([^,=]+),)?([^,=]+)=(.+)", text, re.DOTALL)):
        raise ShoalError("expected KEY=VALUE or MODE,KEY=VALUE, such as mode=opentelemetry")
    key = f"{_MODE.read(match[1])},{match[2]}" if match[1] else match[2]
    try:
        # Nothing reads the value of an unknown key, and it may be a password.
        return f"{key}={TRACE_KEYS[key].read(match[3]) if key in TRACE_KEYS else '...'}"
    except ShoalError as error:
        raise ShoalError(f"{key}: {error.message}") from None


TRACE_SETTING: Final = ValueKind("[MODE,]KEY=VALUE", _read_setting, is_text=True)

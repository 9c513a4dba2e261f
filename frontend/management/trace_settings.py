"""Triton's trace extension: reads and changes the trace settings of the server or of a model."""

import re
from typing import Final

from shoal.config.server.trace_flags import LEVELS, TRITON
from shoal.config.server.tracing import Tracing
from shoal.errors import Code, ShoalError, quote
from shoal.frontend.scheduler_client.link import SchedulerLink
from shoal.ipc.messages.commands import SetTracing

_LARGEST: Final = 2**31 - 1
# For each numeric setting: its field in `TraceRule`, and its least value.
_NUMBERS: Final = {
    "trace_rate": ("rate", 0),
    "trace_count": ("count", -1),
    "log_frequency": ("log_frequency", 0),
}


async def change_trace_settings(link: SchedulerLink, command: SetTracing) -> dict[str, object]:
    """Send the command, and return all the trace settings as they then are."""
    try:
        tracing = (await link.ask(command)).tracing
    except ShoalError as error:
        if error.code is Code.NOT_FOUND:  # Triton reports this as an invalid argument here.
            raise ShoalError(error.message) from None
        raise
    return describe_tracing(tracing)


def read_trace_changes(document: object) -> dict[str, int | None]:
    """Check a client's settings, and return them by field of `TraceRule`. None resets a field."""
    if not isinstance(document, dict):
        raise ShoalError("the request must be a JSON object of trace settings")
    if "trace_file" in document:
        raise ShoalError("trace_file cannot be changed over the network", Code.UNSUPPORTED)
    changes: dict[str, int | None] = {}
    if (levels := document.get("trace_level", [])) != []:
        changes["level"] = None if levels is None else _level(levels)
    for key, (field, least) in _NUMBERS.items():
        if key in document:
            changes[field] = None if document[key] is None else _number(key, document[key], least)
    return changes


def _level(names: object) -> int:
    if names == ["OFF"]:
        return 0
    if isinstance(names, list) and all(isinstance(one, str) and one in LEVELS for one in names):
        return sum(LEVELS[name] for name in set(names))
    raise ShoalError('trace_level must be ["OFF"], or a list of "TIMESTAMPS" and "TENSORS"')


def _number(key: str, text: object, least: int) -> int:
    if not isinstance(text, str):
        raise ShoalError(f'{key} must be a number in a string, such as "10"')
    if not (re.fullmatch(r" *[+-]?[0-9]{1,10} *", text) and least <= int(text) <= _LARGEST):
        raise ShoalError(f"{key} must be from {least} to {_LARGEST}, and is {quote(text)}")
    return int(text)


def describe_tracing(tracing: Tracing) -> dict[str, object]:
    """Return the settings as Triton shows them, with every number in a string."""
    rule = tracing.rule
    document: dict[str, object] = {
        "trace_level": [name for name, bit in LEVELS.items() if rule.level & bit] or ["OFF"],
        "trace_rate": str(rule.rate),
        "trace_count": str(rule.count),
    }
    if tracing.mode == TRITON:
        document |= {"log_frequency": str(rule.log_frequency), "trace_file": tracing.file}
    document["trace_mode"] = tracing.mode
    if tracing.url:  # Leave out any password, and the query, which may hold a token.
        document["url"] = re.sub(r"(?<=://)[^/]*@|\?.*", "", tracing.url)
    if tracing.resources:
        document["resource"] = tracing.resources[-1]
    return document | {name: str(value) for name, value in tracing.batching.items()}

"""The errors of a load request. Each begins with Triton's words, because clients match on them."""

from collections.abc import Collection

from msgspec.structs import replace

from shoal.errors import quote
from shoal.ipc.reports.models import Change, Outcome


def unreadable(name: str, cause: str) -> str:
    return f"failed to load {quote(name)}, failed to poll from model repository: {cause}"


def in_tritons_words(outcome: Outcome, unread: Collection[str]) -> Outcome:
    """`unread` are the models that the scan could not read."""
    if outcome.change is not Change.FAILED:
        return outcome
    name = outcome.model
    rest = outcome.reason.removeprefix(f"cannot load model {name!r}")  # See `Model.note_failure`.
    if rest.startswith(" version "):
        version, _, cause = rest.partition(": ")
        reason = f"load failed for model {name!r}:{version} failed to load: {cause}"
    elif name in unread:
        reason = unreadable(name, rest.removeprefix(": "))
    else:
        reason = f"failed to load {name!r}: {rest.removeprefix(': ')}"
    return replace(outcome, reason=reason)

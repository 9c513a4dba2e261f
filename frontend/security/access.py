"""The one check that stands in front of every call, whatever protocol brought it."""

import hmac
from collections.abc import Iterable
from hashlib import blake2b

from shoal.config.server.restrictions import ApiGroup, Restriction
from shoal.errors import ShoalError


class RestrictedError(ShoalError):
    """The caller has not shown the secret."""


class AccessRules:
    def __init__(self, restrictions: Iterable[Restriction]) -> None:
        """Reads the secrets' files, and raises `ShoalError` for one that will not do."""
        self._rules: dict[ApiGroup, tuple[bytes, bytes, str]] = {}
        for restriction in restrictions:
            header = restriction.header
            message = f"This {restriction.wire.noun} is restricted, expecting header '{header}'"
            rule = header.lower().encode(), _digest(restriction.read_secret()), message
            self._rules |= dict.fromkeys(restriction.groups, rule)

    def check(self, group: ApiGroup | None, headers: Iterable[tuple[bytes, bytes]]) -> None:
        """Raise `RestrictedError` unless a call of this group may go on. One of no group may not.

        As in Triton, only the first header of the name counts, so a request makes one guess.
        """
        if group is None:
            raise RestrictedError("This API is restricted, and belongs to no group")
        if (rule := self._rules.get(group)) is None:
            return
        header, expected, message = rule
        for name, value in headers:
            if name.lower() == header:
                shown = _readings(header, value.strip(b" \t"))
                if any(hmac.compare_digest(_digest(one), expected) for one in shown):
                    return
                break
        raise RestrictedError(message)


def _readings(header: bytes, value: bytes) -> list[bytes]:
    """OpenAI's clients put `Bearer` before a key, which the secret's file need not have."""
    scheme, _, token = value.partition(b" ")
    is_bearer = header == b"authorization" and scheme.lower() == b"bearer"
    return [value, token.lstrip(b" ")] if is_bearer else [value]


def _digest(secret: bytes) -> bytes:
    """Digests are compared, so that the time gives away not even the secret's length."""
    return blake2b(secret).digest()

"""The access check for Triton's restricted APIs, which HTTP and gRPC share."""

import hmac
from collections.abc import Iterable
from hashlib import blake2b

from shoal.config.server.restrictions import ApiGroup, Restriction
from shoal.errors import ShoalError


class RestrictedError(ShoalError):
    """The client did not send the secret that this API requires."""


class AccessRules:
    """The header and the secret that each restricted API group requires."""

    def __init__(self, restrictions: Iterable[Restriction]) -> None:
        """Read the secrets' files. Raises `ShoalError` for one that is unusable."""
        # For each group: the header's name, the secret's digest, and the message of a refusal.
        self._rules: dict[ApiGroup, tuple[bytes, bytes, str]] = {}
        for restriction in restrictions:
            header = restriction.header
            message = f"This {restriction.protocol.noun} is restricted, expecting header '{header}'"
            rule = header.lower().encode(), _digest(restriction.read_secret()), message
            self._rules |= dict.fromkeys(restriction.groups, rule)

    def check(self, group: ApiGroup | None, headers: Iterable[tuple[bytes, bytes]]) -> None:
        """Raise `RestrictedError` unless these headers grant access to the group.

        A call that has no group is always refused. As in Triton, only the first header with the
        right name counts, so a request can make only one guess.
        """
        if group is None:
            raise RestrictedError("This API is restricted, and belongs to no group")
        if (rule := self._rules.get(group)) is None:
            return
        header, expected, message = rule
        for name, value in headers:
            if name.lower() == header:
                shown = _candidate_secrets(header, value.strip(b" \t"))
                if any(hmac.compare_digest(_digest(one), expected) for one in shown):
                    return
                break
        raise RestrictedError(message)


def _candidate_secrets(header: bytes, value: bytes) -> list[bytes]:
    """Return the value with and without `Bearer`, which OpenAI's clients put before a key."""
    scheme, _, token = value.partition(b" ")
    is_bearer = header == b"authorization" and scheme.lower() == b"bearer"
    return [value, token.lstrip(b" ")] if is_bearer else [value]


def _digest(secret: bytes) -> bytes:
    """Hash a secret, so that the time of a comparison does not reveal even its length."""
    return blake2b(secret).digest()

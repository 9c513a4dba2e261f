"""The audit log of calls that change the server, and the rule for who may change its settings."""

import ipaddress
from enum import StrEnum
from types import TracebackType
from typing import Final, Self

from msgspec import Struct

from shoal.config.server.restrictions import GRPC, ApiGroup, ClientProtocol, parse_restrictions
from shoal.config.server.settings import Settings
from shoal.errors import ShoalError, quote
from shoal.frontend.parameters import Headers
from shoal.frontend.security.access import RestrictedError
from shoal.log import logs

# A proxy names its client in one of these headers. Anybody can forge them, so they are only logged.
_CLIENT_HEADERS: Final = (b"x-forwarded-for", b"forwarded", b"x-real-ip")
# Other signs that a call began elsewhere. A browser adds `Origin` to what a web page sends.
_RELAY_HEADERS: Final = (b"via", b"origin")
_RELAY_PREFIXES: Final = (b"x-forwarded-", b"x-envoy-")


class Action(StrEnum):
    """A change that a client can ask for. Each value is how the audit log names it."""

    LOAD = "load model"
    UNLOAD = "unload model"
    LOG_SETTINGS = "change log settings"
    TRACE_SETTINGS = "change trace settings"
    REGISTER = "register shared memory"
    UNREGISTER = "unregister shared memory"


_SETTINGS_GROUPS: Final = {
    Action.LOG_SETTINGS: ApiGroup.LOGGING,
    Action.TRACE_SETTINGS: ApiGroup.TRACE,
}


class CallOrigin(Struct, frozen=True):
    """Where a call came from."""

    address: str
    forwarded_for: str  # The client that a proxy says it is calling for. Empty without a proxy.
    is_local: bool  # Whether the call came over loopback, with no sign of a proxy or a browser.

    @classmethod
    def at(cls, peer: object, headers: Headers) -> Self:
        """`peer` is the host and port of the connection's other end, if they are known."""
        address = str(peer[0]) if isinstance(peer, tuple | list) else "unknown"
        fields = [(name.lower(), value) for name, value in headers]
        named = [value for name, value in fields if name in _CLIENT_HEADERS]
        relayed = bool(named) or any(
            name in _RELAY_HEADERS or name.startswith(_RELAY_PREFIXES) for name, _ in fields
        )
        forwarded_for = b", ".join(named).decode("latin-1")
        return cls(address, forwarded_for, _is_loopback(address) and not relayed)


class AuditedCall:
    """A context manager that writes the outcome of the call inside it to the audit log.

    A load may take minutes, so its start is logged too. `fields` are added to each record.
    """

    def __init__(self, action: Action, client: CallOrigin, **fields: str) -> None:
        self.action = action
        self.client = client
        self._fields = fields
        self._only_reads = False

    def __enter__(self) -> Self:
        if self.action is Action.LOAD:
            self._log("started")
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if not self._only_reads:
            self.log_end(error)

    def add_fields(self, **fields: str) -> None:
        self._fields |= fields

    def mark_read_only(self) -> None:
        """The call has turned out to change nothing, so its end is not logged."""
        self._only_reads = True

    def log_end(self, error: BaseException | None) -> None:
        """Log the outcome. Call this directly for a call that is refused before it can begin."""
        if error is None:
            self._log("done")
        elif isinstance(error, RestrictedError):
            self._log(f"refused: {error.message}")
        elif isinstance(error, Exception):
            self._log(f"failed: {error.message if isinstance(error, ShoalError) else repr(error)}")
        else:  # The task was cancelled.
            self._log("abandoned: the client did not wait, and the change may still be made")

    def _log(self, outcome: str) -> None:
        fields = {"forwarded_for": self.client.forwarded_for, **self._fields}
        given = {name: value for name, value in fields.items() if value}
        logs.audit(self.action, self.client.address, outcome, given)


class SettingsPolicy:
    """Decides who may change the log and trace settings over one protocol.

    A client on this machine may. Any other needs the secret of the settings' API group, or else
    --allow-remote-settings.
    """

    def __init__(self, settings: Settings, protocol: ClientProtocol) -> None:
        texts = (
            settings.grpc_restricted_protocol if protocol is GRPC else settings.http_restricted_api
        )
        restrictions = parse_restrictions(texts, protocol)
        # The access check has already refused any call of these groups that lacks the secret.
        self._restricted = {group for one in restrictions for group in one.groups}
        self._open_to_all = settings.allow_remote_settings
        self._flag = protocol.flag

    def admit(self, call: AuditedCall, changes: object) -> None:
        """Raise `RestrictedError` unless the client may make these changes. Anybody may read."""
        if changes == {}:
            call.mark_read_only()
            return
        call.add_fields(settings=quote(changes))
        group = _SETTINGS_GROUPS[call.action]
        if not (call.client.is_local or self._open_to_all or group in self._restricted):
            raise RestrictedError(
                f"to {call.action} from another machine, or through a proxy, the server needs a "
                f"secret for the group '{group}' ({self._flag}), or --allow-remote-settings=true"
            )


def _is_loopback(address: str) -> bool:
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return False
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback

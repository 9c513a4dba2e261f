"""Parses the flags that make groups of HTTP routes or gRPC calls require a secret.

Any part of a mistyped value may be the secret, so messages quote only parts that cannot be.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Final

from shoal.config.files import read_text
from shoal.config.server.options import ValueKind, absolute, checked_by
from shoal.errors import ShoalError

SECRET_VARIABLES: Final = ("SHOAL_HTTP_RESTRICTED_API", "SHOAL_GRPC_RESTRICTED_PROTOCOL")
MAX_SECRET_BYTES: Final = 8192

_MAX_FILE_BYTES: Final = 2**20
# GROUPS:HEADER=SECRET or GROUPS:HEADER@FILE. Triton refuses a value without `=`, so adding the
# second form changes the meaning of no value that Triton accepts.
_FORMS: Final = re.compile(r"([^:]+):(?:([^=]+)=(.*)|([^=@]+)@([^=]+))", re.DOTALL)
_HEADER_NAME: Final = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_METADATA_NAME: Final = re.compile(r"[\w.-]+", re.ASCII)


class ApiGroup(StrEnum):
    """The groups of routes or calls that can be restricted, under Triton's names."""

    HEALTH = "health"
    METADATA = "metadata"
    INFERENCE = "inference"
    SHARED_MEMORY = "shared-memory"
    MODEL_CONFIG = "model-config"
    MODEL_REPOSITORY = "model-repository"
    STATISTICS = "statistics"
    TRACE = "trace"
    LOGGING = "logging"


@dataclass(frozen=True)
class ClientProtocol:
    """The words that differ between HTTP's restrictions and gRPC's, as Triton has them."""

    flag: str
    noun: str
    header_prefix: str = ""


HTTP: Final = ClientProtocol("--http-restricted-api", "API")
GRPC: Final = ClientProtocol("--grpc-restricted-protocol", "protocol", "triton-grpc-protocol-")


@dataclass(frozen=True)
class Restriction:
    """A header that some groups of calls must carry. Its secret is `value`, or is in `file`."""

    groups: tuple[ApiGroup, ...]
    header: str
    value: str = field(default="", repr=False)
    file: str = ""
    protocol: ClientProtocol = HTTP

    def read_secret(self) -> bytes:
        """Return the secret. Only frontends call this, so only they need to read the file."""
        if not self.file:
            return _checked_secret(self.value, self.protocol)
        # Messages leave out the file's path, which is the secret if `@` was typed for `=`.
        place = f"{self.protocol.flag}: the secret's file for {','.join(self.groups)}"
        try:
            return _checked_secret(read_text(Path(self.file), _MAX_FILE_BYTES), self.protocol)
        except OSError as error:
            raise ShoalError(f"{place} cannot be read: {error.strerror}") from None
        except ShoalError as error:
            raise ShoalError(f"{place}: {error.message}") from None


def parse_restriction(text: str, protocol: ClientProtocol = HTTP) -> Restriction:
    if not (match := _FORMS.fullmatch(text)):
        raise ShoalError(
            "expected GROUPS:HEADER=SECRET, or GROUPS:HEADER@FILE for a secret in a file, such as "
            "model-repository,trace:admin-key@/etc/shoal/admin.key"
        )
    header = match[2] or match[4]
    if not (_METADATA_NAME if protocol is GRPC else _HEADER_NAME).fullmatch(header):
        shown = "gRPC" if protocol is GRPC else "HTTP"
        raise ShoalError(
            f"the header's name is not one that {shown} allows; use letters, digits and dashes "
            "(and no = in the path of a secret's file)"
        )
    groups = tuple(_group(name, protocol) for name in match[1].split(","))
    if match[2]:
        _checked_secret(match[3], protocol)
    if protocol is GRPC:  # gRPC's metadata keys are in lower case.
        header = protocol.header_prefix + header.lower()
    return Restriction(groups, header, match[3] or "", match[5] or "", protocol)


def parse_restrictions(texts: Iterable[str], protocol: ClientProtocol = HTTP) -> list[Restriction]:
    restrictions = [parse_restriction(text, protocol) for text in texts]
    groups = [group for restriction in restrictions for group in restriction.groups]
    for group in ApiGroup:
        if groups.count(group) > 1:
            raise ShoalError(
                f"restricted {protocol.noun.lower()} '{group}' can not be specified in multiple "
                "config groups; name each group once"
            )
    return restrictions


def _group(name: str, protocol: ClientProtocol) -> ApiGroup:
    try:
        return ApiGroup(name)
    except ValueError:
        shown = f" '{name}'" if re.fullmatch(r"[A-Za-z _-]{0,20}", name) else ""
        unknown = f"unknown restricted {protocol.noun.lower()}{shown}"
        raise ShoalError(f"{unknown}; the groups are {', '.join(ApiGroup)}") from None


def _checked_secret(text: str, protocol: ClientProtocol) -> bytes:
    secret = text.strip(" \t\r\n").encode()  # As HTTP trims a header's value.
    if not secret:
        raise ShoalError("the secret is empty")
    if len(secret) > MAX_SECRET_BYTES or re.search(rb"[\x00-\x08\x0a-\x1f\x7f]", secret):
        raise ShoalError(f"the secret must be one line of text, of up to {MAX_SECRET_BYTES} bytes")
    if protocol is GRPC and re.search(rb"[^ -~]", secret):
        raise ShoalError("gRPC can carry only a secret of printable ASCII")
    return secret


def _anchor(text: str, folder: Path) -> str:
    """Make the path of a secret's file absolute, starting from `folder`."""
    file = parse_restriction(text).file
    if not file:
        return text
    if "=" in (path := absolute(file, folder)):
        raise ShoalError("the full path of a secret's file cannot have = in it; move the file")
    return text.removesuffix(file) + path


def _kind(placeholder: str, protocol: ClientProtocol) -> ValueKind:
    return replace(
        checked_by(placeholder, partial(parse_restriction, protocol=protocol)), anchor=_anchor
    )


RESTRICTION: Final = _kind("GROUPS:HEADER=SECRET", HTTP)
GRPC_RESTRICTION: Final = _kind("GROUPS:KEY=SECRET", GRPC)

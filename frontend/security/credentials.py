"""Reads and checks the secrets of restricted APIs, and the TLS certificates and keys."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final, NoReturn

from msgspec import Struct

from shoal.config.files import read_text
from shoal.config.server.restrictions import GRPC, parse_restrictions
from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.frontend.security.access import AccessRules
from shoal.linux.syscalls import memfd_create

_ALPN_PROTOCOLS: Final = {"http": "http/1.1", "grpc": "h2"}
_MAX_FILE_BYTES: Final = 4 << 20
_MISMATCHES: Final = ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED")


class Credentials(Struct, frozen=True):
    """The access rules and TLS of HTTP and of gRPC. Each is None if it is not in use."""

    access: AccessRules | None = None
    tls: ssl.SSLContext | None = None
    grpc_access: AccessRules | None = None
    grpc_tls: ssl.SSLContext | None = None


def load_credentials(settings: Settings) -> Credentials:
    """Read every file. Raises `ShoalError`, naming the flag, for one that is unusable."""
    restrictions = parse_restrictions(settings.http_restricted_api)
    grpc = settings.serves_grpc()
    protocols = parse_restrictions(settings.grpc_restricted_protocol, GRPC) if grpc else []
    root = settings.http_root_cert if settings.http_use_ssl_mutual else ""
    files = settings.http_server_cert, settings.http_server_key, root
    grpc_root = settings.grpc_root_cert if settings.grpc_use_ssl_mutual else ""
    grpc_files = settings.grpc_server_cert, settings.grpc_server_key, grpc_root
    return Credentials(
        AccessRules(restrictions) if restrictions else None,
        _tls_context("http", *files) if settings.uses_tls() else None,
        AccessRules(protocols) if protocols else None,
        _tls_context("grpc", *grpc_files) if grpc and settings.grpc_uses_tls() else None,
    )


def _tls_context(service: str, cert_file: str, key_file: str, root_file: str) -> ssl.SSLContext:
    """Make a server's TLS context. With a `root_file`, clients must show a certificate."""
    # Unlike a default context, this one trusts none of the system's authorities.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = max(context.minimum_version, ssl.TLSVersion.TLSv1_2)
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.set_alpn_protocols([_ALPN_PROTOCOLS[service]])
    cert = f"--{service}-server-cert {cert_file}"
    key = f"--{service}-server-key {key_file}"

    def refuse_passphrase() -> NoReturn:  # OpenSSL would prompt on the terminal.
        raise ShoalError(f"{key} has a passphrase; remove it with `openssl pkey`")

    with _pem(cert_file, cert) as cert_copy, _pem(key_file, key) as key_copy:
        # Check the certificate alone first: the error for the pair does not say which file is bad.
        _load_certificates(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), cert_copy, cert)
        try:
            context.load_cert_chain(cert_copy, key_copy, refuse_passphrase)
        except OSError as error:
            reason = getattr(error, "reason", None)
            if reason in _MISMATCHES:
                raise ShoalError(f"{key} is not the key of the first one in {cert}") from None
            if reason and reason.endswith(("TOO_SMALL", "TOO_WEAK")):
                raise ShoalError(f"{cert} is too weak for OpenSSL ({reason})") from None
            raise ShoalError(f"{key} holds no private key in PEM form") from None
    if root_file:
        root = f"--{service}-root-cert {root_file}"
        with _pem(root_file, root) as root_copy:
            _load_certificates(context, root_copy, root)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def _load_certificates(context: ssl.SSLContext, file: str, subject: str) -> None:
    try:
        context.load_verify_locations(file)
    except OSError:
        raise ShoalError(f"{subject} holds no certificate in PEM form, or a damaged one") from None


def _read_pem(file: str, subject: str) -> bytes:
    try:
        text = read_text(Path(file), _MAX_FILE_BYTES)
    except OSError as error:
        raise ShoalError(f"cannot read {subject}: {error.strerror}") from None
    # Concatenated files may each have a byte order mark.
    return text.replace("\ufeff", "").encode()


@contextmanager
def _pem(file: str, subject: str) -> Iterator[str]:
    """Yield the path of an in-memory copy that OpenSSL can read, whatever the file's encoding."""
    with os.fdopen(memfd_create("pem"), "wb") as copy:
        copy.write(_read_pem(file, subject))
        copy.flush()
        yield f"/proc/self/fd/{copy.fileno()}"

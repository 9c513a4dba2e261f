"""Checks that the TLS flags are complete, so that a missing one never turns TLS off."""

from collections.abc import Collection

from shoal.config.server.settings import Settings
from shoal.errors import ShoalError


def check_tls_flags(settings: Settings, given: Collection[str]) -> None:
    """Check HTTP's TLS flags, without opening their files. Raises `ShoalError`.

    `given` names the flags that were set explicitly, even if only to their defaults.
    """
    files = {
        "--http-server-cert": settings.http_server_cert,
        "--http-server-key": settings.http_server_key,
        "--http-root-cert": settings.http_root_cert,
    }
    mutual = settings.http_use_ssl_mutual
    if not settings.uses_tls():
        if named := [flag for flag, file in files.items() if file]:
            raise ShoalError(
                f"{named[0]} is set, but HTTP would be served in the clear; "
                "add --http-use-ssl=true, or remove it"
            )
        return
    if not settings.http_use_ssl and "http-use-ssl" in given:
        raise ShoalError("--http-use-ssl-mutual needs TLS, but --http-use-ssl is false; change one")
    missing = [flag for flag, file in files.items() if not file]
    if not mutual and not settings.http_root_cert:
        missing.remove("--http-root-cert")
    if missing:
        switch = "--http-use-ssl-mutual" if mutual else "--http-use-ssl"
        raise ShoalError(f"{switch} needs {' and '.join(missing)} too")
    if settings.http_root_cert and not mutual and "http-use-ssl-mutual" not in given:
        raise ShoalError(
            "--http-root-cert is set, but no client would be asked for a certificate; "
            "add --http-use-ssl-mutual=true, or remove it"
        )


def check_grpc_tls_flags(settings: Settings, given: Collection[str]) -> None:
    """Check gRPC's TLS flags, more loosely than HTTP's, since Triton's command lines must work.

    In Triton, `--grpc-use-ssl-mutual` wins over `--grpc-use-ssl`, and an unneeded file is ignored.
    """
    files = {
        "--grpc-server-cert": settings.grpc_server_cert,
        "--grpc-server-key": settings.grpc_server_key,
    }
    if settings.grpc_use_ssl_mutual:
        files["--grpc-root-cert"] = settings.grpc_root_cert
    missing = [flag for flag, file in files.items() if not file]
    if settings.grpc_uses_tls() and missing:
        switch = "--grpc-use-ssl-mutual" if settings.grpc_use_ssl_mutual else "--grpc-use-ssl"
        raise ShoalError(f"{switch} needs {' and '.join(missing)} too")
    # Triton turns TLS on at any mention of --grpc-use-ssl-mutual, even as false.
    if not settings.grpc_uses_tls() and len(missing) < len(files) and "grpc-use-ssl" not in given:
        named = next(flag for flag, file in files.items() if file)
        raise ShoalError(
            f"{named} is set, but gRPC would be served in the clear; "
            "add --grpc-use-ssl=true, or --grpc-use-ssl=false if that is meant"
        )

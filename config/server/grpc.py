"""Warns when gRPC is less protected than HTTP, or is off because it would be."""

from collections.abc import Iterator
from typing import Final

from shoal.config.server.restrictions import GRPC, parse_restrictions
from shoal.config.server.settings import Settings

DEFAULT_PORT: Final = 8001


def grpc_warnings(settings: Settings) -> Iterator[str]:
    if not settings.guards_http() or settings.allow_grpc is False:
        return
    if not settings.serves_grpc():
        yield (
            "gRPC is off, because HTTP has restrictions or TLS and those do not cover gRPC. To "
            "turn it on, give --grpc-restricted-protocol or --grpc-use-ssl to match, or "
            "--allow-grpc=true to serve it unguarded; --allow-grpc=false silences this"
        )
        return
    http = parse_restrictions(settings.http_restricted_api)
    grpc = parse_restrictions(settings.grpc_restricted_protocol, GRPC)
    restricted = {group for one in grpc for group in one.groups}
    gaps = []
    if groups := [group for one in http for group in one.groups if group not in restricted]:
        gaps.append(f"{','.join(groups)} needs no secret (--grpc-restricted-protocol)")
    if settings.http_use_ssl_mutual and not settings.grpc_use_ssl_mutual:
        gaps.append("clients need no certificate (--grpc-use-ssl-mutual)")
    if settings.uses_tls() and not settings.grpc_uses_tls():
        gaps.append("it is served in the clear (--grpc-use-ssl)")
    if gaps:
        yield f"gRPC is less guarded than HTTP: {'; '.join(gaps)}"

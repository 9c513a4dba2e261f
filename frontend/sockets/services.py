"""Where the settings ask each of the frontends' services to listen."""

from msgspec import Struct

from shoal.config.server.grpc import DEFAULT_PORT
from shoal.config.server.settings import Settings


class ServicePort(Struct, frozen=True):
    served: bool
    address: str
    port: int  # 0 picks a free one.
    reuse: bool = False  # Whether other servers may listen on it too.


def service_ports(settings: Settings) -> dict[str, ServicePort]:
    """Return every service, served or not, by the name that its flags have."""
    address = settings.http_address
    return {
        "http": ServicePort(
            settings.allow_http, address, settings.http_port, settings.reuse_http_port
        ),
        "grpc": ServicePort(
            settings.serves_grpc(),
            settings.grpc_address or address,
            DEFAULT_PORT if settings.grpc_port is None else settings.grpc_port,
            settings.reuse_grpc_port,
        ),
        "metrics": ServicePort(
            settings.allow_metrics, settings.metrics_address or address, settings.metrics_port
        ),
    }

"""What a call needs of the connection and the frontend that it came to."""

import sys
from collections.abc import Callable
from typing import Any, Final, Protocol

from msgspec import Struct

from shoal.config.server.settings import Settings
from shoal.frontend.grpc.statuses import GrpcError, Status
from shoal.frontend.grpc.transport.admission import Admission
from shoal.frontend.grpc.transport.http2 import Http2Session
from shoal.frontend.grpc.transport.writer import FrameWriter
from shoal.frontend.inference.uploads import Uploads
from shoal.frontend.scheduler_client.link import SchedulerLink

MAX_OPEN_CALLS: Final = 32768  # In one frontend.
# Each connection may have this many even so, or one client could shut out all the others.
RESERVED_CALLS: Final = 8
# Metadata or a single response up to this size is not charged to --max-buffered-bytes.
UNCOUNTED_BYTES: Final = 4096
_MAX_PROTOBUF_BYTES: Final = 2**31 - 1


class SizeLimit(Struct, frozen=True, order=True):
    """The largest request that a call takes, and what decides that."""

    size_bytes: int
    origin: str

    def error(self) -> GrpcError:
        # "larger than max" are gRPC's usual words, which clients look for.
        text = f"the message is larger than max: {self.size_bytes} bytes ({self.origin})"
        return GrpcError(Status.RESOURCE_EXHAUSTED, text)


class CallResources:
    """The memory and the limits that all of a frontend's calls share."""

    def __init__(self, settings: Settings, uploads: Uploads, link: SchedulerLink) -> None:
        self.settings = settings
        self.uploads = uploads
        self.link = link
        self.admission = Admission(uploads.budget, settings.http_read_timeout_secs)
        self.open_calls = 0
        self.size_limit = min(
            SizeLimit(uploads.budget.limit_bytes, "--max-buffered-bytes"),
            SizeLimit(_MAX_PROTOBUF_BYTES, "protobuf's limit"),
            SizeLimit(settings.grpc_max_input_size or sys.maxsize, "--grpc-max-input-size"),
        )


class Carrier(Protocol):
    """The connection that carries a call."""

    resources: CallResources
    session: Http2Session[Any]
    writer: FrameWriter
    peer: tuple[str, int] | None
    received_s: float  # When the client last sent anything.
    turn_ends_s: float  # When the connection must let others have the event loop.

    def defer(self, work: Callable[[], None]) -> None:
        """Do this in a later turn of the loop."""

"""What a job is, and the messages in which it travels between a frontend and a helper.

Each message is a length and then MessagePack. One job's conversation is:

1. To the helper: `JobStart`, one byte with a descriptor for each of its `files`, and then the bytes
   of each input that is in no file.
2. To the frontend: `JobDone`, or a `JobError` that ends the conversation.
3. If the job has no `into_block`, to the frontend: the bytes of the parts. Otherwise, to the
   helper: a `Destination`, which the helper answers with those bytes or with `PartsWritten`, unless
   it says to drop them.
"""

import importlib
import struct
from collections.abc import Sequence
from typing import Any, Final, Generic, TypeVar

import msgspec
from msgspec import Raw, Struct

from shoal.errors import Code, ShoalError
from shoal.frontend.statuses import FieldError, HttpError
from shoal.ipc.messages.inference import TensorPiece

LENGTH: Final = struct.Struct("<I")
# The limit on a job's result, which the event loop has to decode. Anything large must be a part.
MAX_RESULT_BYTES: Final = 4 << 20

_MAX_ERROR_CHARACTERS: Final = 1 << 16
_KEPT_CHARACTERS: Final = 2048

Buffer = bytes | memoryview
ResultT = TypeVar("ResultT", bound=Struct | None)


class HelperJob(Struct, Generic[ResultT]):
    """Work for a helper. A subclass's fields are its arguments, and should be small."""

    def run(self, inputs: Sequence[Buffer]) -> tuple[ResultT, Sequence[Buffer]]:
        """Return a result and the parts, or raise `ShoalError`. The inputs are read-only."""
        raise NotImplementedError


class PackedStruct(Struct, array_like=True):
    """A struct of any class, with the name by which the other process finds that class."""

    module: str
    name: str
    fields: Raw

    @classmethod
    def of(cls, value: Struct | None) -> "PackedStruct":
        kind = type(value)
        return cls(kind.__module__, kind.__name__, Raw(msgspec.msgpack.encode(value)))

    def unpack(self) -> Any:
        if self.name == type(None).__name__:
            return None
        kind = getattr(importlib.import_module(self.module), self.name)
        return msgspec.msgpack.decode(self.fields, type=kind)


class JobInput(Struct, array_like=True):
    """Where the helper finds one input."""

    size_bytes: int
    # A piece's `block` is the index of a file, and its `offset` is from the start of that file.
    # Without pieces, the input's bytes follow on the socket.
    pieces: list[TensorPiece] = []
    datatype: str = ""  # Needed to put the pieces of a tensor together.


class JobStart(Struct, array_like=True):
    job: PackedStruct
    inputs: list[JobInput]
    files: int
    into_block: bool


class JobDone(Struct, array_like=True, tag=True):
    result: PackedStruct
    sizes_bytes: list[int]  # Of each part.


class Destination(Struct, array_like=True):
    """Where to write each part, in the file whose descriptor follows."""

    offsets: list[int] | None  # None if there is no block, and the parts must use the socket.
    drop: bool = False  # If set, the parts are not wanted at all.


class PartsWritten(Struct, array_like=True, tag=True):
    error: str | None = None  # Why not all were written, such as a full /dev/shm.


class JobError(Struct, array_like=True, tag=True):
    """An exception, on its way out of a helper."""

    message: bytes
    code: Code | None = None  # None if it was no `ShoalError`. The message is then a traceback.
    status: int | None = None
    field: bytes | None = None

    @classmethod
    def of(cls, error: ShoalError) -> "JobError":
        return cls(
            encode_text(error.message[:_MAX_ERROR_CHARACTERS]),
            error.code,
            error.status if isinstance(error, HttpError) else None,
            encode_text(error.field) if isinstance(error, FieldError) else None,
        )

    def as_error(self) -> Exception:
        message = decode_text(self.message)
        if self.code is None:
            return RuntimeError(f"a job failed in a codec helper:\n{message}")
        if self.status is not None:
            return HttpError(self.status, message)
        if self.field is not None:
            return FieldError(decode_text(self.field), message)
        return ShoalError(message, self.code)


def framed(message: Struct) -> bytes:
    payload = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(payload)) + payload


def encode_text(text: str) -> bytes:
    """Encode text from a client. JSON allows lone surrogates, which a struct's `str` does not."""
    return text.encode(errors="surrogatepass")


def decode_text(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


def shortened(name: str) -> str:
    """Cut the middle out of a name that is too long to be valid. `quote` shows only its ends."""
    if len(name) <= 2 * _KEPT_CHARACTERS:
        return name
    return name[:_KEPT_CHARACTERS] + name[-_KEPT_CHARACTERS:]

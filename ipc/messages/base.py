"""The base class of all messages, and the form in which an error crosses between processes."""

import zlib

from msgspec import Struct

from shoal.errors import Code, ShoalError


def _tag_for(class_name: str) -> int:
    """Derive a class's tag from its name, because an integer is quicker to decode than a string.

    If two names in one union ever collide, msgspec refuses the union when it is imported.
    """
    return zlib.crc32(class_name.encode()) & 0xFFFF


class TaggedStruct(Struct, array_like=True, tag=_tag_for, gc=False):
    """Encoded as an array that begins with a tag for its class, so that it can be in a union.

    The garbage collector does not track messages: they hold no cycles, and each request makes
    several.
    """


class Failure(TaggedStruct):
    """A `ShoalError` in a form that a message can carry."""

    message: str
    code: Code = Code.INTERNAL

    @classmethod
    def of(cls, error: ShoalError) -> "Failure":
        return cls(error.message, error.code)

    def as_error(self) -> ShoalError:
        return ShoalError(self.message, self.code)

"""The protocol's version, which two processes compare when they connect.

It is a hash of the messages' schema, so it changes whenever a message does, or any struct or enum
that a message carries. Frontends and a scheduler that are restarted separately during an upgrade
therefore cannot misread each other.
"""

import zlib
from collections.abc import Iterator
from enum import Enum
from functools import cache

from msgspec import inspect, structs

from shoal.ipc.messages.frame import Frame
from shoal.ipc.messages.memory import MemoryCall, SegmentGrant


@cache
def protocol_version() -> int:
    return schema_hash(Frame, MemoryCall | SegmentGrant)


def schema_hash(*types: object) -> int:
    """Hash the names, order and types of the fields of these types, and of all that they hold."""
    words = _describe(inspect.multi_type_info(types), set())
    return zlib.crc32("\0".join(words).encode())


def _describe(node: object, seen: set[type]) -> Iterator[str]:
    """Spell out one of `msgspec.inspect`'s descriptions, in the same words in every process."""
    if isinstance(node, inspect.StructType):
        yield f"{node.cls.__name__} {node.tag} {node.array_like}"
        if node.cls not in seen:
            seen.add(node.cls)
            yield from _describe(node.fields, seen)
    elif isinstance(node, inspect.Field):
        yield node.encode_name
        yield from _describe(node.type, seen)
    elif isinstance(node, inspect.Type):
        yield type(node).__name__
        yield from _describe(structs.astuple(node), seen)
    elif isinstance(node, tuple):
        yield str(len(node))
        for part in node:
            yield from _describe(part, seen)
    elif isinstance(node, type) and issubclass(node, Enum):
        yield from (f"{member.name}={member.value}" for member in node)
    else:
        yield repr(node)

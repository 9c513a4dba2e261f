"""Questions about the protobuf schema of a model configuration."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from shoal.config.pbtxt.triton_schemas import model_config_schema

ROOT: Descriptor = model_config_schema().message_types_by_name["ModelConfig"]


def is_map(field: FieldDescriptor) -> bool:
    return field.message_type is not None and field.message_type.GetOptions().map_entry


def field_paths(message: Descriptor = ROOT) -> Iterator[tuple[str, ...]]:
    """The names that lead to each field of `message`, at any depth."""
    for field in message.fields:
        yield (field.name,)
        if field.message_type:
            yield from ((field.name, *path) for path in field_paths(field.message_type))


@cache
def parent_paths() -> dict[str, list[tuple[str, ...]]]:
    """For each name of a field, the paths of the blocks that have such a field."""
    found = defaultdict(list)
    for path in field_paths():
        found[path[-1]].append(path[:-1])
    return dict(found)

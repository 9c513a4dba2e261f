"""Registers placeholders for the classes that an exported program returns its tensors in.

An archive only names such a class, for example a `ModelOutput` of transformers, and torch refuses
to load it unless the class is registered. Only the tensors are served, so with a placeholder the
class's library need not be installed.
"""

import json
import zipfile
from collections import namedtuple
from collections.abc import Iterator
from typing import Any

from torch.utils import _pytree as pytree

from shoal.workers.backends.pytorch.files import GRAPH_SUFFIXES, ModelFile


def register_output_classes(file: ModelFile) -> None:
    with zipfile.ZipFile(file.path) as archive:
        entry = next(name for name in archive.namelist() if f"/{name}".endswith(GRAPH_SUFFIXES))
        module = json.loads(archive.read(entry))["graph_module"]
    results = json.loads(module["module_call_graph"][0]["signature"]["out_spec"])[1]
    for node in _nodes(results):
        is_tuple = node["type"] == "collections.namedtuple"
        name = node["context" if is_tuple else "type"]
        if name is None or name in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
            continue
        if is_tuple:
            _register_tuple(name, len(node["children_spec"]))
        else:
            _register_class(name)


def _nodes(node: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield node
    for child in node["children_spec"]:
        yield from _nodes(child)


def _register_tuple(name: str, size: int) -> None:
    fields = [f"field{index}" for index in range(size)]
    pytree._register_namedtuple(namedtuple("OutputPlaceholder", fields), serialized_type_name=name)


def _register_class(name: str) -> None:
    class OutputPlaceholder:
        def __init__(self, children: list[Any], context: object) -> None:
            self.flattened = list(children), context

    pytree.register_pytree_node(
        OutputPlaceholder,
        lambda one: one.flattened,
        OutputPlaceholder,
        serialized_type_name=name,
        to_dumpable_context=lambda context: context,  # The context stays as the archive has it.
        from_dumpable_context=lambda context: context,
    )

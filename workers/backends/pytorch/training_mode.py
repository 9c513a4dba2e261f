"""Keeps a model that was saved in training mode from being served in it.

In training mode dropout is random, and batch normalisation mixes the rows of a batch, which come
from different clients. `eval()` ends that for a scripted module. Tracing and `torch.export` write
the mode into each operation as a constant argument, which `eval()` does not change.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Final

import torch

from shoal.errors import ConfigError
from shoal.workers.backends.pytorch.options import TRAINING_MODE

# The arguments that make an operation train, and the value that each has in evaluation mode.
_EVALUATING: Final = {"train": False, "training": False, "use_input_stats": False, "dropout_p": 0.0}
_RATES: Final = ("p", "dropout")


def evaluate_script(module: Any) -> None:
    """Put a TorchScript module in evaluation mode, including any operation that was traced.

    Call this before the first run, which compiles the graphs.
    """
    for layer in module.modules():
        # Only layers saved in training mode are changed. In any other, an operation that trains was
        # written to do so.
        if getattr(layer, "training", False):
            for method in layer._c._method_names():
                _evaluate_graph(layer._c._get_method(method).graph)
    module.eval()


def refuse_training(program: Any) -> None:
    """Raise `ConfigError` if an exported program has an operation in training mode.

    The program does not record its mode, so its author may have meant that. It is not changed.
    """
    graphs = (one.graph for one in program.graph_module.modules() if hasattr(one, "graph"))
    for node in (node for graph in graphs for node in graph.nodes):
        if (schema := getattr(node.target, "_schema", None)) is None:
            continue
        names = (argument.name for argument in schema.arguments)
        if _training_arguments(dict(zip(names, node.args, strict=False)) | node.kwargs):
            raise ConfigError(
                f"the model's {schema.name} was exported in training mode",
                hint="call eval() before exporting it, "
                f'or keep that mode with the parameter {TRAINING_MODE}: "true"',
            )


def _evaluate_graph(graph: Any) -> None:
    for node in list(_nodes(graph)):
        if not node.kind().startswith("aten::") or node.schema() == "(no schema)":
            continue
        names = [argument.name for argument in torch._C.parse_schema(node.schema()).arguments]
        values = [_constant_or_itself(value) for value in node.inputs()]
        for name in _training_arguments(dict(zip(names, values, strict=False))):
            constant = graph.insertConstant(_EVALUATING[name])
            constant.node().moveBefore(node)
            node.replaceInput(names.index(name), constant)


def _training_arguments(arguments: Mapping[str, Any]) -> list[str]:
    """Return the names of the arguments that put this call in training mode."""
    if "eps" in arguments and arguments.get("running_mean") is None:
        return []  # A normalisation that keeps no statistics is the same in both modes.
    if any(arguments.get(rate) == 0 for rate in _RATES):
        return []
    constants = {name: one for name, one in arguments.items() if isinstance(one, bool | float)}
    return [name for name in _EVALUATING if constants.get(name)]


def _constant_or_itself(value: Any) -> Any:
    return value.toIValue() if value.node().kind() == "prim::Constant" else value


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)

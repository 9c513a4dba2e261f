"""A published checkpoint, and an ONNX graph that is written one operator at a time."""

import json
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

OPSET = helper.make_opsetid("", 20)  # The first that has Gelu.

Value = str  # The name of a tensor in the graph.
Shape = list[int | str]  # A name stands for a size that varies.


class Graph:
    def __init__(self, hub_model: str) -> None:
        # This shows a progress bar, and keeps the files in Hugging Face's cache for next time.
        self.config = json.loads(Path(hf_hub_download(hub_model, "config.json")).read_bytes())
        self.weights = load_file(hf_hub_download(hub_model, "model.safetensors"))
        self._model = helper.make_model_gen_version(
            helper.make_graph([], hub_model, [], []), opset_imports=[OPSET]
        )
        self._graph = self._model.graph

    @property
    def labels(self) -> str:
        """The names of the classes in order, one a line."""
        names = self.config["id2label"]
        return "".join(f"{names[str(index)]}\n" for index in range(len(names)))

    def input(self, name: str, dtype: type[np.generic], shape: Shape) -> Value:
        datatype = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._graph.input.append(helper.make_tensor_value_info(name, datatype, shape))
        return name

    def output(self, name: str, value: Value, shape: Shape) -> None:
        self._graph.node.append(helper.make_node("Identity", [value], [name]))
        self._graph.output.append(
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        )

    def op(self, operator: str, *operands: object, **attributes: object) -> Value:
        """Add an operator. An operand that is not a `Value` is stored as a constant."""
        inputs = [one if isinstance(one, Value) else self._constant(one) for one in operands]
        result = f"{operator}_{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(operator, inputs, [result], **attributes))
        return result

    def parameters(self, layer: str, *names: str) -> list[np.ndarray]:
        return [self.weights[f"{layer}.{name}"] for name in names]

    def linear(self, layer: str, x: Value) -> Value:
        weight, bias = self.parameters(layer, "weight", "bias")
        return self.op("Add", self.op("MatMul", x, weight.T), bias)

    def save(self, path: Path) -> None:
        onnx.save(self._model, path)

    def _constant(self, values: object) -> Value:
        name = f"constant_{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
        return name

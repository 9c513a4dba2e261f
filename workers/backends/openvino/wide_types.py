"""Keeps OpenVINO from silently giving wrong answers for integers and FP64.

OpenVINO narrows every 64-bit or unsigned 32-bit integer to INT32, and FP64 to FP32. It also does
some integer operations, such as division and sums, in FP32, which is exact only up to 2**24.

FP64 and constants that do not fit are refused at load. Whether an integer operation is right
depends on the request, so its operands and its result become extra outputs of the model. After each
run, OpenVINO's reference implementation repeats it in the true type, and the two must agree.
Operations on shapes and constants alone are not repeated.
"""

from importlib import import_module
from typing import Any, Final

import numpy as np

from shoal.errors import Code, ConfigError, ShoalError
from shoal.ipc.shm.tensors import DTYPES, Array
from shoal.workers.backends.casts import checked_cast
from shoal.workers.backends.openvino.library import import_openvino
from shoal.workers.backends.openvino.options import FP64_AS_FP32

_INT32: Final = np.iinfo(np.int32)
_EXACT_IN_FP32: Final = 2**24
_OPEN_END: Final = 2**63 - 2  # Exporters write a slice's open end as about this, or its negative.
_NARROWED: Final = ("i64", "u64", "u32")
_WIDE: Final = (*_NARROWED, "i32")
_INTEGERS: Final = (*_WIDE, "i16", "u16", "i8", "u8")
_DIVISIONS: Final = ("Divide", "FloorMod", "Mod")
_SLICES: Final = ("Slice", "StridedSlice")
_ARITHMETIC: Final = frozenset(
    {
        *_DIVISIONS,
        *("Abs", "Add", "Clamp", "Convert", "CumSum", "MatMul", "Maximum", "Minimum", "Multiply"),
        *("Negative", "Power", "Range", "Relu", "Select", "Sign", "Subtract", "TopK"),
        *("Equal", "NotEqual", "Greater", "GreaterEqual", "Less", "LessEqual"),
        *("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"),
        *("BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"),
        *("BitwiseLeftShift", "BitwiseRightShift"),
    }
)
# These operations only move values or give positions, so they need no check.
_EXACT: Final = frozenset(
    {
        *_SLICES,
        *("Broadcast", "Concat", "Gather", "GatherElements", "GatherND", "Identity", "NonZero"),
        *("OneHot", "Pad", "Parameter", "Reshape", "Result", "Roll", "Split", "Squeeze", "Tile"),
        *("Transpose", "Unsqueeze", "VariadicSplit", "Assign", "ReadValue"),
    }
)
_HINT: Final = "serve the model with a backend that computes in its own types, such as onnxruntime"


def is_only_returned(port: Any) -> bool:
    """Return whether a tensor only goes straight to outputs, and so is never narrowed.

    OpenVINO narrows INT64 even then.
    """
    users = [use.get_node() for use in port.get_target_inputs()]
    return _type_of(port) != "i64" and all(
        user.get_type_name() == "Result"
        or (user.get_type_name() == "Identity" and is_only_returned(user.output(0)))
        for user in users
    )


def check_input(name: str, array: Array) -> None:
    """Raise `ShoalError` if the input has a value that OpenVINO's narrower type cannot hold."""
    is_narrowed = array.dtype in (np.int64, np.uint64, np.uint32)
    if is_narrowed and _any_outside(array, _INT32.min, _INT32.max):
        raise ShoalError(f"input {name!r} has a value beyond INT32, in which OpenVINO computes")
    if array.dtype == np.float64:
        checked_cast(array, DTYPES["FP32"], f"input {name!r}", Code.INVALID_ARG)


def refuse_fp64(model: Any) -> None:
    """Raise `ConfigError` if the model computes in FP64 on a request's values."""
    for node in _computed_from_inputs(model):
        only_passes = node.get_type_name() in ("Parameter", "Identity", "Result")
        if only_passes and all(map(is_only_returned, node.outputs())):
            continue
        if any(_type_of(port) == "f64" for port in node.outputs()):
            raise ConfigError(
                f"the model's {node.get_friendly_name()!r} is FP64, "
                "which OpenVINO would compute in FP32",
                hint=f'{_HINT}, or accept that with the parameter {FP64_AS_FP32}: "true"',
            )


def refuse_large_constants(model: Any) -> None:
    """Raise `ConfigError` if narrowing to INT32 would change one of the model's constants."""
    for node in model.get_ordered_ops():
        if node.get_type_name() != "Constant" or _type_of(node.output(0)) not in _NARROWED:
            continue
        users = node.output(0).get_target_inputs()
        if all(use.get_index() and use.get_node().get_type_name() in _SLICES for use in users):
            continue  # A slice's bound means the same when it is clamped.
        values = node.data
        if values.dtype == np.int64:
            values = values[(values > -_OPEN_END) & (values < _OPEN_END)]
        if _any_outside(values, _INT32.min, _INT32.max):
            raise ConfigError(
                f"the model's constant {node.get_friendly_name()!r} has a value beyond INT32, "
                "in which OpenVINO computes",
                hint=_HINT,
            )


class IntegerChecks:
    """Checks, after each run, the integer operations that OpenVINO may have got wrong."""

    def __init__(self, model: Any) -> None:
        """Add the outputs that the checks need to `model`, after its own.

        Call it before compiling.
        """
        nodes = _computed_from_inputs(model)
        computed = {node.get_instance_id() for node in nodes}
        self._operations: list[_ArithmeticCheck | _GatherCheck] = []
        for node in nodes:
            if _may_be_wrong(node):
                self._operations.append(_ArithmeticCheck(model, node))
            elif node.get_type_name() == "Gather":
                indexes, axis = (node.input_value(index).get_node() for index in (1, 2))
                if indexes.get_instance_id() in computed and axis.get_type_name() == "Constant":
                    self._operations.append(_GatherCheck(model, node, axis.data.item()))

    def check(self, request: Any) -> None:
        """Raise `ShoalError` for the first operation that the last run got wrong."""
        for operation in self._operations:
            operation.check(request)


class _ArithmeticCheck:
    """Repeats one operation in its true type, and compares the result with the run's.

    An operation that cannot be repeated passes only if all its values are exact in FP32.
    """

    def __init__(self, model: Any, node: Any) -> None:
        self._openvino = openvino = import_openvino()
        self._kind, self._name = node.get_type_name(), node.get_friendly_name()
        self._result = _expose(model, node.output(0))
        self._result_types = [port.get_element_type() for port in node.outputs()]
        ports = node.input_values()
        self._reference = None
        if self._kind in _ARITHMETIC:
            # The reference is a copy of the node, so that it does not keep the whole graph in
            # memory.
            placeholders = [
                openvino.op.Parameter(port.get_element_type(), port.get_partial_shape())
                for port in ports
            ]
            self._reference = _with_inputs(node, placeholders)
        else:
            ports = [port for port in ports if _type_of(port) in _WIDE]
        # Each operand is a constant's true value, or the index of the output that has its value.
        self._operands = [self._constant(port) or _expose(model, port) for port in ports]

    def check(self, request: Any) -> None:
        operands = [
            request.get_output_tensor(one) if isinstance(one, int) else one
            for one in self._operands
        ]
        result = request.get_output_tensor(self._result)
        if not result.size:
            return
        if self._kind in _DIVISIONS:
            self._check_divisor(operands[0].data, operands[1].data)
        expected = [self._openvino.Tensor(kind, result.shape) for kind in self._result_types]
        if self._reference and self._reference.evaluate(expected, operands):
            differs = expected[0].data != result.data
            if differs.any():
                right, given = expected[0].data[differs].flat[0], result.data[differs].flat[0]
                raise self._error(f"gives {given} in place of {right}")
            return
        for tensor in (*operands, result):
            is_wide = tensor.element_type.get_type_name() in _WIDE
            if is_wide and _any_outside(tensor.data, 1 - _EXACT_IN_FP32, _EXACT_IN_FP32 - 1):
                raise self._error(f"may be wrong for a value of {_EXACT_IN_FP32} or more")

    def _check_divisor(self, dividend: Array, divisor: Array) -> None:
        """Refuse division by zero and overflow, which would crash the reference implementation."""
        overflows = (dividend == np.iinfo(dividend.dtype).min) & (divisor == -1)
        if overflows.any() or not divisor.all():
            problem = "divides an integer by zero, or overflows"
            raise ShoalError(f"the model's {self._kind} {self._name!r} {problem}")

    def _error(self, problem: str) -> ShoalError:
        return ShoalError(
            f"OpenVINO computes integers in INT32 or FP32, so the model's {self._kind} "
            f"{self._name!r} {problem}; {_HINT}",
            Code.INVALID_ARG,
        )

    def _constant(self, port: Any) -> Any:
        node = port.get_node()
        if node.get_type_name() != "Constant":
            return None
        tensor = self._openvino.Tensor(port.get_element_type(), port.get_shape())
        node.get_tensor_view().copy_to(tensor)
        return tensor


class _GatherCheck:
    """Refuses an index that is out of range, such as an unknown token.

    OpenVINO would give zeros.
    """

    def __init__(self, model: Any, node: Any, axis: int) -> None:
        self._name, self._axis = node.get_friendly_name(), axis
        self._indexes = _expose(model, node.input_value(1))
        shape = import_module("openvino.opset13").shape_of(node.input_value(0))
        self._shape = _expose(model, shape.output(0))

    def check(self, request: Any) -> None:
        size = int(request.get_output_tensor(self._shape).data[self._axis])
        if _any_outside(request.get_output_tensor(self._indexes).data, -size, size - 1):
            problem = f"has an index that is out of bounds for its {size} entries"
            raise ShoalError(f"the model's Gather {self._name!r} {problem}", Code.INVALID_ARG)


def _expose(model: Any, port: Any) -> int:
    """Make a tensor an output of the model, and return that output's index."""
    model.add_results([import_openvino().op.Result(port)])
    return len(model.outputs) - 1


def _with_inputs(node: Any, inputs: list[Any]) -> Any:
    """Return a copy of the node that takes `inputs`, and is not part of the node's graph."""
    factories = import_module("openvino.utils.node_factory")
    factory = factories.NodeFactory(node.get_type_info().version_id)
    return factory.create(node.get_type_name(), inputs, node.get_attributes())


def _computed_from_inputs(model: Any) -> list[Any]:
    """The nodes that depend on the values of a request, and not just on its shapes."""
    found: dict[int, Any] = {}
    for node in model.get_ordered_ops():
        kind = node.get_type_name()
        sources = (port.get_node().get_instance_id() for port in node.input_values())
        if kind == "Parameter" or (kind != "ShapeOf" and any(map(found.__contains__, sources))):
            found[node.get_instance_id()] = node
    return list(found.values())


def _may_be_wrong(node: Any) -> bool:
    """Return whether narrowing, or computing in FP32, could change the node's integer result."""
    kind = node.get_type_name()
    if kind in _EXACT or not node.get_input_size():
        return False
    operand, result = _type_of(node.input_value(0)), _type_of(node.output(0))
    if kind == "Convert":
        if operand in _WIDE:
            return result in _INTEGERS and (operand, result) != ("i32", "i64")
        return operand in ("f32", "f64") and result in _WIDE
    if kind in _ARITHMETIC:
        return operand in _INTEGERS or result in _INTEGERS
    return result in _WIDE


def _type_of(port: Any) -> str:
    return str(port.get_element_type().get_type_name())


def _any_outside(values: Array, least: int, most: int) -> bool:
    return bool(values.size) and (int(values.min()) < least or int(values.max()) > most)

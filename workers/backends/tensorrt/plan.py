"""What an engine says about its inputs, outputs and profiles."""

from typing import Any, Final

from msgspec import Struct

from shoal.config.model import ANY_SIZE, Shape
from shoal.errors import Code, ShoalError
from shoal.workers.backends.tensorrt.profiles import OptimizationProfile, ShapeRange

# The keys are names in TensorRT's `DataType`. TensorRT's own `nptype` is no use, as it raises for
# BF16.
DATATYPES: Final = {"FLOAT": "FP32", "HALF": "FP16"} | {
    name: name for name in ("BF16", "BOOL", "INT8", "INT32", "INT64", "UINT8")
}


class PlanTensor(Struct, frozen=True):
    """One input or output of an engine."""

    name: str
    native_type: str
    shape: Shape
    # True for a shape tensor, whose values are sizes that TensorRT needs before the run.
    is_shape: bool
    on_host: bool

    @property
    def datatype(self) -> str | None:
        return DATATYPES.get(self.native_type)


class Plan(Struct, frozen=True):
    """A description of an engine that has none of TensorRT's own objects in it."""

    inputs: dict[str, PlanTensor]
    outputs: dict[str, PlanTensor]
    profiles: tuple[OptimizationProfile, ...]

    @property
    def tensors(self) -> list[PlanTensor]:
        return [*self.inputs.values(), *self.outputs.values()]


def read_plan(trt: Any, engine: Any) -> Plan:
    """Describe the engine, or raise `ShoalError` if it has a tensor that Shoal cannot serve."""
    inputs: dict[str, PlanTensor] = {}
    outputs: dict[str, PlanTensor] = {}
    indexes = range(engine.num_optimization_profiles)
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        tensor = PlanTensor(
            name,
            engine.get_tensor_dtype(name).name,
            tuple(engine.get_tensor_shape(name)),
            engine.is_shape_inference_io(name),
            engine.get_tensor_location(name) == trt.TensorLocation.HOST,
        )
        if (tensor.on_host or tensor.is_shape) and ANY_SIZE in tensor.shape:
            problem = f"the plan's {name!r} is a shape tensor or on the host, and varies in size"
            raise ShoalError(f"{problem}; build it with a fixed size", Code.UNSUPPORTED)
        for index in () if tensor.on_host else indexes:
            _check_linear(trt, engine, name, index)
        is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
        if is_input and tensor.is_shape and not tensor.on_host:
            problem = f"the plan takes shape tensor {name!r} on the GPU"
            raise ShoalError(f"{problem}; build it to take that on the host", Code.UNSUPPORTED)
        (inputs if is_input else outputs)[name] = tensor
    profiles = tuple(
        OptimizationProfile(
            index, {name: _range(engine, one, index) for name, one in inputs.items()}
        )
        for index in indexes
    )
    return Plan(inputs, outputs, profiles)


def _check_linear(trt: Any, engine: Any, name: str, profile: int) -> None:
    description = engine.get_tensor_format_desc(name, profile)
    if hasattr(trt, "TensorFormat"):
        is_linear = engine.get_tensor_format(name, profile) == trt.TensorFormat.LINEAR
    else:  # The lean bindings have `get_tensor_format`, but not the type that it returns.
        is_linear = description.startswith("Row major linear")
    if not is_linear:
        raise ShoalError(
            f"the plan's {name!r} is in a non-linear format ({description}), which Shoal cannot "
            "serve; build the plan with linear (chw) inputs and outputs",
            Code.UNSUPPORTED,
        )


def _range(engine: Any, tensor: PlanTensor, profile: int) -> ShapeRange:
    if tensor.is_shape:
        # The index really comes first here, though the binding names its arguments the other way.
        if not (bounds := engine.get_tensor_profile_values(profile, tensor.name)):
            problem = f"profile {profile} has no values for shape tensor {tensor.name!r}"
            raise ShoalError(f"{problem}; build it with set_shape_input", Code.UNSUPPORTED)
    elif ANY_SIZE in tensor.shape:
        bounds = engine.get_tensor_profile_shape(tensor.name, profile)
    else:
        bounds = [tensor.shape] * 3
    return ShapeRange(*map(tuple, bounds))

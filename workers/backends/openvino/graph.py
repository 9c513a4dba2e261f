"""An OpenVINO model, given the shapes and datatypes that its configuration asks for."""

from contextlib import suppress
from typing import Any, Final

from shoal.config.datatypes import BY_CONFIG_NAME
from shoal.config.model import ANY_SIZE, Config
from shoal.errors import ConfigError
from shoal.workers.backends.openvino.library import cause_of, import_openvino
from shoal.workers.backends.openvino.options import OpenVinoOptions
from shoal.workers.backends.openvino.wide_types import refuse_fp64, refuse_large_constants
from shoal.workers.backends.signatures.configured_shapes import (
    Side,
    configured_shape,
    shape_for_unknown_rank,
)
from shoal.workers.backends.signatures.model_signature import ModelSignature, ModelTensor

_ELEMENT_TYPES: Final = {
    "BOOL": "boolean",
    "BF16": "bf16",
    **{f"FP{bits}": f"f{bits}" for bits in (16, 32, 64)},
    **{f"INT{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
}
_DATATYPES: Final = {element: datatype for datatype, element in _ELEMENT_TYPES.items()}
_FLOATS: Final = ("BF16", "FP16", "FP32", "FP64")
_SIDES: Final[tuple[Side, ...]] = ("input", "output")


def declares_batch(model: Any) -> bool:
    """Whether the layout of every tensor starts with N."""
    helpers = import_openvino().layout_helpers
    layouts = [port.get_node().get_layout() for port in model.inputs + model.outputs]
    return all(helpers.has_batch(each) and helpers.batch_idx(each) == 0 for each in layouts)


class PreparedModel:
    """Reshapes a model for its configuration and describes the result, ready to compile."""

    def __init__(self, model: Any, config: Config, options: OpenVinoOptions) -> None:
        self._openvino = import_openvino()
        self._config = config
        self.model = model
        self._names = {side: self._choose_names(side) for side in _SIDES}
        self.fixed_rows = 0  # If not 0, every batch must be padded to this many rows.
        if options.reshapes:
            self._reshape_as_configured()
        if config["max_batch_size"]:
            self._allow_batches(options.fixes_batch)
        if not options.allows_fp64:
            refuse_fp64(self.model)
        refuse_large_constants(self.model)
        # These are the model's own datatypes, in the order of its ports. The signature has those of
        # the configuration, which may differ.
        self.input_datatypes = [_datatype_of(port) for port in self.model.inputs]
        self.output_datatypes = [_datatype_of(port) for port in self.model.outputs]
        self.signature = ModelSignature(self._describe("input"), self._describe("output"))

    def _ports(self, side: Side) -> dict[str, Any]:
        return dict(zip(self._names[side], getattr(self.model, f"{side}s"), strict=True))

    def _choose_names(self, side: Side) -> list[str]:
        """Pick one name for each port, preferring a configured one.

        A port may have several, or none.
        """
        written = {entry["name"] for entry in self._config[side]}
        names: list[str] = []
        for index, port in enumerate(getattr(self.model, f"{side}s")):
            unused = port.get_names() - set(names)
            if unused & written:
                names.append(min(unused & written))
            elif unused:
                names.append(port.any_name if port.any_name in unused else min(unused))
            else:
                names.append(f"{side}_{index}")
        return names

    def _reshape(self, shapes: dict[int, Any]) -> None:
        """Replace the model by a reshaped copy, since a failure leaves it half changed."""
        model = self.model.clone()
        model.reshape({index: self._openvino.PartialShape(each) for index, each in shapes.items()})
        self.model = model

    def _reshape_as_configured(self) -> None:
        shapes = {}
        for index, (name, port) in enumerate(self._ports("input").items()):
            if shape := configured_shape(self._config, "input", name):
                shapes[index] = list(shape)
                if self._config["max_batch_size"] and _sizes(port):
                    shapes[index][0] = _sizes(port)[0]  # `_allow_batches` sets axis 0.
        try:
            self._reshape(shapes)
        except RuntimeError as error:
            message = f"the model cannot be reshaped to its inputs' dims: {cause_of(error)}"
            hint = "give the dims that it was exported with"
            raise ConfigError(message, ("parameters", "RESHAPE_IO_LAYERS"), hint) from None

    def _allow_batches(self, fixed: bool) -> None:
        """Make axis 0 variable or, failing that, large enough for the largest batch.

        A model that allows neither stays as it was, for `verify_spec` to explain.
        """
        shapes = [_sizes(port) for port in self.model.inputs]
        if not all(shapes) or not shapes:
            return
        if not fixed and all(shape[0] == ANY_SIZE for shape in shapes):
            return
        original, most = self.model, self._config["max_batch_size"]
        written = {entry["name"] for entry in self._config["output"]}
        choices = [most] if fixed else [ANY_SIZE, most]
        if shapes[0][0] > most:
            choices.append(shapes[0][0])
        for rows in choices:
            with suppress(RuntimeError):
                self._reshape({index: [rows, *shape[1:]] for index, shape in enumerate(shapes)})
                ports = self._ports("output")
                served = [_sizes(ports[name]) for name in written & set(ports) or ports]
                if all(shape[:1] in ([], [rows], [ANY_SIZE]) for shape in served):
                    self.fixed_rows = max(rows, 0)
                    return
            self.model = original

    def _served_datatype(self, side: Side, name: str, port: Any) -> str | None:
        """Return the datatype that clients see.

        As in Triton, that is the configured one, unless the conversion would drop fractions.
        """
        own = _datatype_of(port)
        written = {entry["name"]: entry.get("data_type") for entry in self._config[side]}
        datatype = BY_CONFIG_NAME.get(written.get(name) or "")
        if not (own and datatype and datatype.name in _ELEMENT_TYPES):
            return own
        source, target = (datatype.name, own) if side == "input" else (own, datatype.name)
        return own if source in _FLOATS and target not in _FLOATS else datatype.name

    def _describe(self, side: Side) -> dict[str, ModelTensor]:
        tensors = {}
        for name, port in self._ports(side).items():
            shape = tuple(_sizes(port))
            if port.get_partial_shape().rank.is_dynamic:
                shape = shape_for_unknown_rank(self._config, side, name)
            elif self.fixed_rows and shape[:1] == (self.fixed_rows,):
                shape = (ANY_SIZE, *shape[1:])
            native = f"tensor of {port.get_element_type().get_type_name()}"
            datatype = self._served_datatype(side, name, port)
            tensors[name] = ModelTensor(name, datatype, shape, native_type=native)
        return tensors


def _datatype_of(port: Any) -> str | None:
    return _DATATYPES.get(port.get_element_type().get_type_name())


def _sizes(port: Any) -> list[int]:
    """Return the port's shape. It is empty for a scalar, and if the rank is unknown."""
    shape = port.get_partial_shape()
    if shape.rank.is_dynamic:
        return []
    return [size.get_length() if size.is_static else ANY_SIZE for size in shape]

"""Archives from `torch._inductor.aoti_compile_and_package`."""

import json
import zipfile
from collections.abc import Sequence
from typing import Any, Final

import torch

from shoal.config.model import ANY_SIZE
from shoal.errors import ShoalError
from shoal.workers.backends.pytorch.aoti_shapes import CompiledInput, check_shapes, read_inputs
from shoal.workers.backends.pytorch.files import ModelFile
from shoal.workers.backends.pytorch.program import (
    Program,
    Slot,
    input_names,
    leaf_paths,
    output_names,
)
from shoal.workers.backends.pytorch.tensors import DATATYPE_OF

_MODEL: Final = "model"  # An archive may hold several, and this is the name of a lone one.
_MAX_SOURCE_BYTES: Final = 256 * 2**20


class Aoti(Program):
    is_archive = True

    def __init__(self, file: ModelFile, device: str | None, batches: bool) -> None:
        source, compiled_for = _read(file)
        if device and device.partition(":")[0] != compiled_for:
            kind = "KIND_CPU" if compiled_for == "cpu" else "KIND_GPU"
            raise ShoalError(
                f"{file.shown} was compiled for {compiled_for}, and this instance runs on "
                f"{device}; compile it for that, or give its instance_group kind: {kind}"
            )
        self.device = device or compiled_for
        self._batches = batches
        try:
            self._compiled = read_inputs(source)
        except ValueError as error:
            raise ShoalError(
                f"{file.shown} cannot be served safely, since the shapes that it takes cannot be "
                f"told from its source: {error}; compile it with PyTorch 2.13, or with fixed shapes"
            ) from None
        # Past its Python wrapper, which parses the call's structure again for each run.
        self._loader = torch._inductor.aoti_load_package(str(file.path)).loader
        given, results = map(leaf_paths, self._loader.get_call_spec())
        if len(given) == len(self._compiled):
            names = [input_names(index, path) for index, path in enumerate(given)]
        else:  # Some arguments were not tensors, and the archive does not say which.
            names = [(f"INPUT__{index}",) for index in range(len(self._compiled))]
        self.inputs = list(map(_slot, names, self._compiled))
        self.outputs = [Slot(output_names(index, path)) for index, path in enumerate(results)]

    def run(self, values: dict[int, Any], names: Sequence[str]) -> Any:
        tensors = [values[index] for index in range(len(self._compiled))]
        shapes = [tuple(tensor.shape) for tensor in tensors]
        sizes = check_shapes(self._compiled, shapes, names, self._batches)
        for index, compiled in enumerate(self._compiled):
            if compiled.strides:  # Such as channels_last.
                strides = [stride.value(sizes) for stride in compiled.strides]
                tensor = tensors[index]
                tensors[index] = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
        return self._loader.run(tensors)


def _read(file: ModelFile) -> tuple[str, str]:
    """The C++ that calls its kernels, and the kind of device that they are for."""
    source, device = "", ""
    with zipfile.ZipFile(file.path) as archive:
        for entry in archive.infolist():
            if f"data/aotinductor/{_MODEL}/" not in entry.filename:
                continue
            if entry.filename.endswith(".cpp") and entry.file_size <= _MAX_SOURCE_BYTES:
                text = archive.read(entry).decode(errors="replace")
                source = text if "AOTInductorModel::run_impl" in text else source
            elif entry.filename.endswith("metadata.json"):
                device = json.loads(archive.read(entry)).get("AOTI_DEVICE_KEY", device)
    if not (source and device):
        raise ShoalError(
            f"{file.shown} lacks the source or the metadata of a model called {_MODEL!r}; "
            "write it with torch._inductor.aoti_compile_and_package"
        )
    return source, device


def _slot(names: tuple[str, ...], compiled: CompiledInput) -> Slot:
    shape = tuple(ANY_SIZE if axis.size.symbols else axis.size.value({}) for axis in compiled.axes)
    rows = compiled.axes[0] if shape[:1] == (ANY_SIZE,) else None
    return Slot(
        names,
        f"tensor of torch.{compiled.dtype}",
        DATATYPE_OF.get(getattr(torch, compiled.dtype, None)),
        shape,
        max_rows=rows.high if rows else None,
    )

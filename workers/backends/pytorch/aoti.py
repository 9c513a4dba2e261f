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
    ProgramPort,
    input_names,
    leaf_paths,
    output_names,
)
from shoal.workers.backends.pytorch.tensors import DATATYPE_OF

_MODEL: Final = "model"  # An archive may hold several models. A lone one has this name.
_MAX_SOURCE_BYTES: Final = 256 * 2**20


class AotiProgram:
    """A model that AOTInductor compiled to machine code. Shapes are checked before each run."""

    is_archive = True

    def __init__(self, file: ModelFile, device: str | None, batched: bool) -> None:
        source, compiled_for = _read(file)
        if device and device.partition(":")[0] != compiled_for:
            kind = "KIND_CPU" if compiled_for == "cpu" else "KIND_GPU"
            raise ShoalError(
                f"{file.relative_path} was compiled for {compiled_for}, and this instance runs on "
                f"{device}; compile it for that, or give its instance_group kind: {kind}"
            )
        self.device = device or compiled_for
        self._batched = batched
        try:
            self._compiled = read_inputs(source)
        except ValueError as error:
            raise ShoalError(
                f"{file.relative_path} cannot be served safely, "
                f"since the shapes that it takes cannot be told from its source: {error}; "
                "compile it with PyTorch 2.13, or with fixed shapes"
            ) from None
        # The loader is used directly, because its Python wrapper parses the call's structure again
        # on each run.
        self._loader = torch._inductor.aoti_load_package(str(file.path)).loader
        given, results = map(leaf_paths, self._loader.get_call_spec())
        if len(given) == len(self._compiled):
            names = [input_names(index, path) for index, path in enumerate(given)]
        else:  # Some arguments were not tensors, and the archive does not say which.
            names = [(f"INPUT__{index}",) for index in range(len(self._compiled))]
        self.inputs = list(map(_port, names, self._compiled))
        self.outputs = [
            ProgramPort(output_names(index, path)) for index, path in enumerate(results)
        ]

    def run(self, values: dict[int, Any], names: Sequence[str]) -> Any:
        tensors = [values[index] for index in range(len(self._compiled))]
        shapes = [tuple(tensor.shape) for tensor in tensors]
        sizes = check_shapes(self._compiled, shapes, names, self._batched)
        for index, compiled in enumerate(self._compiled):
            if compiled.strides:  # The code expects another layout, such as channels_last.
                strides = [stride.value(sizes) for stride in compiled.strides]
                tensor = tensors[index]
                tensors[index] = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
        return self._loader.run(tensors)


def _read(file: ModelFile) -> tuple[str, str]:
    """Return the C++ source that calls the model's kernels, and the kind of device they are for."""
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
            f"{file.relative_path} lacks the source or the metadata of a model called {_MODEL!r}; "
            "write it with torch._inductor.aoti_compile_and_package"
        )
    return source, device


def _port(names: tuple[str, ...], compiled: CompiledInput) -> ProgramPort:
    shape = tuple(ANY_SIZE if axis.size.symbols else axis.size.value({}) for axis in compiled.axes)
    rows = compiled.axes[0] if shape[:1] == (ANY_SIZE,) else None
    return ProgramPort(
        names,
        f"tensor of torch.{compiled.dtype}",
        DATATYPE_OF.get(getattr(torch, compiled.dtype, None)),
        shape,
        max_rows=rows.high if rows else None,
    )

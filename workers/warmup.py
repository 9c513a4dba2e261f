"""`model_warmup`: made-up batches that an instance runs before it takes traffic."""

import math
from itertools import chain
from pathlib import Path

import numpy as np

from shoal.config.datatypes import BYTES, DATATYPES
from shoal.config.errors import ShoalError
from shoal.config.model import ModelSpec, Warmup, WarmupInput
from shoal.config.shapes import fits, reshape
from shoal.ipc.tensors import DTYPES, Array, read_array
from shoal.workers.backends import Backend, Request
from shoal.workers.failures import as_failure
from shoal.workers.local_batch import run_locally
from shoal.workers.local_stream import LocalStream


def warm_up(backend: Backend, spec: ModelSpec, streams: dict[int, LocalStream]) -> None:
    for warmup in spec.warmups:
        try:
            requests = _requests(warmup, spec, backend.context.directory / "warmup")
            for _ in range(max(warmup.count, 1)):
                for result in chain.from_iterable(run_locally(backend, requests, streams)):
                    if isinstance(result, ShoalError):
                        raise result
        except Exception as error:
            reason = as_failure(error).message
            raise ShoalError(f"warm-up {warmup.name!r} failed: {reason}") from error


def _requests(warmup: Warmup, spec: ModelSpec, folder: Path) -> list[Request]:
    """As in Triton, a batch of n rows is n requests of one row."""
    declared = {tensor.name: tensor for tensor in spec.inputs}
    inputs = {}
    for sample in warmup.inputs:
        array = _sample(sample, folder)
        tensor = declared[sample.name]
        if tensor.reshape is not None and fits(array.shape, tensor.dims):
            array = array.reshape(reshape(array.shape, tensor.dims, tensor.reshape))
        inputs[sample.name] = array.reshape(1, *array.shape) if spec.max_batch_size else array
        inputs[sample.name].flags.writeable = False
    outputs = [tensor.name for tensor in spec.outputs]
    return [Request(dict(inputs), outputs, ticket=-1 - row) for row in range(warmup.rows)]


def _sample(sample: WarmupInput, folder: Path) -> Array:
    dtype = DTYPES[sample.datatype]
    if sample.data_file:
        return _read(sample, folder)
    if sample.datatype == BYTES:  # As in Triton, random strings are empty too.
        return np.full(sample.dims, b"", dtype)
    if not sample.random:
        return np.zeros(sample.dims, dtype)
    # Random bytes would be NaNs and wild indices, which many models refuse.
    generator = np.random.default_rng()
    if dtype.kind in "biu":
        return generator.integers(0, 2, sample.dims).astype(dtype)
    return generator.random(sample.dims).astype(dtype)


def _read(sample: WarmupInput, folder: Path) -> Array:
    name = f"warmup/{sample.data_file}"
    try:
        data = (folder / sample.data_file).read_bytes()
    except OSError as error:
        raise ShoalError(f"cannot read {name}: {error.strerror}") from error
    needed_bytes = math.prod(sample.dims) * DATATYPES[sample.datatype].size_bytes
    if len(data) < needed_bytes:
        raise ShoalError(
            f"{name} has {len(data)} bytes, but input {sample.name!r} needs {needed_bytes}"
        )
    try:
        return read_array(data, sample.datatype, sample.dims)
    except ValueError as error:
        raise ShoalError(f"{name} is not length-prefixed BYTES data: {error}") from error

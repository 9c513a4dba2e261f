"""`model_warmup`: the synthetic batches that an instance runs before it takes traffic."""

from pathlib import Path

import numpy as np

from shoal.config.datatypes import BYTES
from shoal.config.model import ModelSpec, Warmup, WarmupInput
from shoal.config.shapes import fits, reshape
from shoal.errors import ShoalError
from shoal.ipc.messages.inference import SEQUENCE_END, SEQUENCE_START
from shoal.ipc.shm.tensors import DTYPES, Array
from shoal.workers.backends import Backend, Request
from shoal.workers.execution.adapter import BatchAdapter
from shoal.workers.execution.local_batch import LocalRequest, run_locally, synthetic_sequence_id
from shoal.workers.execution.local_inputs import blank, from_file, read_only
from shoal.workers.host.local_streams import LocalStream
from shoal.workers.process.failures import as_exception, as_failure


def warm_up(
    backend: Backend, spec: ModelSpec, adapter: BatchAdapter, streams: dict[int, LocalStream]
) -> None:
    for warmup in spec.warmups:
        try:
            inputs = _inputs(warmup, spec, backend.context.directory)
            for _ in range(max(warmup.count, 1)):
                batch = [_request(spec, inputs, number) for number in range(1, warmup.rows + 1)]
                unfinished = batch
                while unfinished:
                    unfinished = run_locally(backend, adapter, streams, unfinished)
                for result in (response for one in batch for response in one.responses):
                    if isinstance(result, ShoalError):
                        raise result
        except (Exception, SystemExit) as error:
            reason = as_failure(as_exception(error)).message
            raise ShoalError(f"warm-up {warmup.name!r} failed: {reason}") from error


def _inputs(warmup: Warmup, spec: ModelSpec, directory: Path) -> dict[str, Array]:
    declared = {tensor.name: tensor for tensor in spec.inputs}
    inputs = {}
    for sample in warmup.inputs:
        array = _sample(sample, directory)
        tensor = declared.get(sample.name)  # A control or a state input is not declared.
        if tensor and tensor.reshape is not None and fits(array.shape, tensor.dims):
            array = array.reshape(reshape(array.shape, tensor.dims, tensor.reshape))
        inputs[sample.name] = read_only(array[np.newaxis] if spec.max_batch_size else array)
    return inputs


def _request(spec: ModelSpec, inputs: dict[str, Array], number: int) -> LocalRequest:
    """Make one request of one row. As in Triton, a warm-up of n rows is n such requests."""
    request = Request(dict(inputs), [tensor.name for tensor in spec.outputs], ticket=-number)
    # The request is a whole sequence, so that the model keeps nothing of it.
    if spec.sequences or spec.iterative:
        request.correlation_id = synthetic_sequence_id(spec, number)
        request.flags = SEQUENCE_START if spec.iterative else SEQUENCE_START | SEQUENCE_END
    # State overrides the adapter's own inputs. So passing the sample as state lets it supply its
    # own value for a control or a state input.
    return LocalRequest(request, state=dict(inputs) if spec.sequences else {})


def _sample(sample: WarmupInput, directory: Path) -> Array:
    if sample.data_file:
        file = f"warmup/{sample.data_file}"
        return from_file(directory, file, sample.name, sample.datatype, sample.dims)
    if sample.datatype == BYTES or not sample.random:  # As in Triton, random strings are empty too.
        return blank(sample.datatype, sample.dims)
    # Random bytes would give NaNs and out-of-range indices, which many models refuse.
    dtype, generator = DTYPES[sample.datatype], np.random.default_rng()
    if dtype.kind in "biu":
        return generator.integers(0, 2, sample.dims).astype(dtype)
    return generator.random(sample.dims).astype(dtype)

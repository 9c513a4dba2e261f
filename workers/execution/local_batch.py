"""Runs a batch with no scheduler and no shared memory, for a warm-up or for `shoal.testing`."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from shoal.config.datatypes import BYTES
from shoal.config.model import ModelSpec
from shoal.errors import ShoalError
from shoal.ipc.messages.inference import SEQUENCE_START
from shoal.ipc.shm.tensors import Array
from shoal.workers.backends.interface import Backend, Later, Request, Response
from shoal.workers.execution.adapter import BatchAdapter
from shoal.workers.execution.local_inputs import as_received, read_only
from shoal.workers.host.local_streams import LocalStream


class LocalRequest(Struct):
    """A request, with the responses that it has had so far."""

    request: Request
    slot: int = -1  # Its sequence's slot under the direct strategy, as in `Infer`.
    # Its sequence's implicit state, by input name. The responses update it in place.
    state: dict[str, Array] = {}
    responses: list[Response | ShoalError] = []


def run_locally(
    backend: Backend,
    adapter: BatchAdapter,
    streams: dict[int, LocalStream],
    batch: Sequence[LocalRequest],
    limit_s: float | None = None,
) -> list[LocalRequest]:
    """Execute the batch once, and return the requests that the model has rescheduled.

    `streams` is where the backend's host looks up a ticket's stream. `limit_s` is the longest wait
    for a request's last response once `execute` has returned.
    """
    requests, indexes = adapter.prepare(
        [one.request for one in batch], [one.state for one in batch], [one.slot for one in batch]
    )
    streams |= {request.ticket: LocalStream() for request in requests}
    results = backend.execute(requests)
    for request, result in zip(requests, results, strict=True):
        if result is not Later.STREAMED:
            streams[request.ticket].send(None if isinstance(result, Later) else result, True)
    backend.release_inputs()
    for one in batch:
        for response in streams[one.request.ticket].results(limit_s):
            one.responses.append(_finish(adapter, one, response))
    for request in requests:
        del streams[request.ticket]
    indexed = zip(batch, indexes, strict=True)
    rescheduled = [one for one, index in indexed if results[index] is Later.RESCHEDULED]
    for one in rescheduled:
        one.request = replace(one.request, flags=one.request.flags & ~SEQUENCE_START)
    return rescheduled


def synthetic_sequence_id(spec: ModelSpec, number: int) -> int | str:
    """Return `number` as a sequence id: a string if the model's id control takes strings."""
    controls = spec.sequences.controls if spec.sequences else ()
    return str(number) if any(control.datatype == BYTES for control in controls) else number


def _finish(
    adapter: BatchAdapter, local: LocalRequest, response: Response | ShoalError
) -> Response | ShoalError:
    if isinstance(response, ShoalError):
        return response
    shapes = {name: array.shape for name, array in local.request.inputs.items()}
    try:
        # Called only for the error that it raises on a misspelt output.
        adapter.names.to_send(response.outputs, local.request.outputs)
        response, state = adapter.finish(response, local.request.outputs, shapes)
    except ShoalError as error:
        return error
    local.state.update({name: read_only(as_received(array)) for name, array in state.items()})
    return response

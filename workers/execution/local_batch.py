"""Runs requests to their end with no scheduler: for warming up, and for testing a model."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from shoal.config.datatypes import BYTES
from shoal.config.model import ModelSpec
from shoal.errors import ShoalError
from shoal.ipc.messages.inference import SEQUENCE_START
from shoal.ipc.shm.tensors import Array
from shoal.workers.backends.interface import Backend, Later, Request, Response
from shoal.workers.execution.adapter import Adapter
from shoal.workers.execution.made_inputs import as_received, read_only
from shoal.workers.streaming.local_stream import LocalStream


class LocalRequest(Struct):
    """A request, and what has come of it."""

    request: Request
    slot: int = -1  # As in `Infer`.
    state: dict[str, Array] = {}  # Its sequence's, by input name. Its responses update it.
    responses: list[Response | ShoalError] = []


def run_locally(
    backend: Backend,
    adapter: Adapter,
    batch: Sequence[LocalRequest],
    streams: dict[int, LocalStream],
    limit_s: float | None = None,
) -> None:
    """The backend's host must look for tickets in `streams`."""
    while batch:
        requests, places = adapter.prepare(
            [one.request for one in batch],
            [one.state for one in batch],
            [one.slot for one in batch],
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
        placed = zip(batch, places, strict=True)
        batch = [one for one, place in placed if results[place] is Later.RESCHEDULED]
        for one in batch:
            one.request = replace(one.request, flags=one.request.flags & ~SEQUENCE_START)


def made_up_id(spec: ModelSpec, number: int) -> int | str:
    """A sequence's id of the kind that the model's control takes."""
    controls = spec.sequences.controls if spec.sequences else ()
    return str(number) if any(control.datatype == BYTES for control in controls) else number


def _finish(
    adapter: Adapter, local: LocalRequest, response: Response | ShoalError
) -> Response | ShoalError:
    if isinstance(response, ShoalError):
        return response
    shapes = {name: array.shape for name, array in local.request.inputs.items()}
    try:
        adapter.names.to_send(response.outputs, local.request.outputs)  # For its error.
        response, state = adapter.finish(response, local.request.outputs, shapes)
    except ShoalError as error:
        return error
    local.state.update({name: read_only(as_received(array)) for name, array in state.items()})
    return response

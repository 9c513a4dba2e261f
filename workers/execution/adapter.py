"""What happens between the scheduler's batch and the backend's: padding, controls and state.

It knows nothing of shared memory, so a worker, a warm-up and `shoal.testing` all use it.
"""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from shoal.config.model import ModelSpec, Shape
from shoal.ipc.shm.tensors import Array
from shoal.workers.backends.interface import Request, Response
from shoal.workers.execution.padding import pad, trim
from shoal.workers.execution.sequences import SequenceTensors
from shoal.workers.outputs.names import OutputNames


class Adapter:
    def __init__(self, spec: ModelSpec, directory: Path) -> None:
        """Reads the initial states from the model's folder."""
        self._padding = spec.padding
        self._sequences = spec.sequences and SequenceTensors(
            spec.sequences, spec.max_batch_size > 0, directory
        )
        self.names = OutputNames(spec)
        self.needed = bool(self._padding or self._sequences)

    def prepare(
        self, requests: list[Request], states: Sequence[Mapping[str, Array]], slots: Sequence[int]
    ) -> tuple[list[Request], Sequence[int]]:
        """Return the backend's batch, and the index in it of each of `requests`.

        Each request has a state, which may be empty, and a slot, which is -1 unless the strategy
        is direct.
        """
        if self._padding and len(requests) > 1:
            requests = pad(self._padding, requests)
        if self._sequences:
            requests = list(map(self._sequences.supply, requests, states))
            if slots[0] >= 0:
                return self._sequences.seat(requests, slots), slots
        return requests, range(len(requests))

    def finish(
        self, response: Response, wanted: Collection[str], shapes: Mapping[str, Shape]
    ) -> tuple[Response, dict[str, Array]]:
        """Return the response as its client is to have it, and the state that it leaves.

        `shapes` are those of its request's inputs, as they were sent.
        """
        if self._padding:
            response = trim(self._padding, response, wanted, shapes)
        return response, self._sequences.new_state(response) if self._sequences else {}

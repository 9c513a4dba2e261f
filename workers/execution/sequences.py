"""The tensors that `sequence_batching` gives a model of any backend: controls and state."""

from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from shoal.config.datatypes import BYTES
from shoal.config.model import Shape
from shoal.config.scheduling import ControlKind, Sequences, StateSpec
from shoal.config.shapes import fits
from shoal.errors import Code, ShoalError
from shoal.ipc.messages.inference import SEQUENCE_END, SEQUENCE_START
from shoal.ipc.shm.tensors import DTYPES, Array, datatype_of
from shoal.workers.backends.interface import Request, Response
from shoal.workers.execution.local_inputs import blank, from_file, read_only
from shoal.workers.host.local_streams import FIRST_NOT_READY_TICKET


class SequenceTensors:
    """Adds control inputs and implicit state to requests, and finds new state in responses."""

    def __init__(self, sequences: Sequences, batched: bool, directory: Path) -> None:
        self._row: Shape = (1,) if batched else ()  # A sequence's request has one row.
        self._states = sequences.states
        self._initial = {
            one.input_name: self._initial_state(one, directory) for one in self._states
        }
        self._state_outputs = [state.output_name for state in self._states]
        self._id_controls = [
            control for control in sequences.controls if control.kind is ControlKind.ID
        ]
        self._flag_controls = [
            (one.name, one.kind, [self._control(value, one.datatype) for value in one.false_true])
            for one in sequences.controls
            if one.kind is not ControlKind.ID
        ]
        self._tickets = count(FIRST_NOT_READY_TICKET, -1)

    def add_controls_and_state(self, request: Request, state: Mapping[str, Array]) -> Request:
        """Add the control and state inputs, and request the state outputs.

        They replace any inputs of the same names that the client sent.
        """
        controls = self._controls(request.correlation_id, request.flags, ready=True)
        inputs = {**request.inputs, **controls, **self._initial, **state}
        more = [name for name in self._state_outputs if name not in request.outputs]
        return replace(request, inputs=inputs, outputs=[*request.outputs, *more])

    def arrange_by_slot(self, requests: Sequence[Request], slots: Sequence[int]) -> list[Request]:
        """Put each request at the index of its slot.

        Each empty slot gets a *not-ready* request: blank inputs, and a READY control that is false.
        """
        by_slot = dict(zip(slots, requests, strict=True))
        first, size = by_slot[min(slots)], max(slots) + 1
        if size == len(by_slot):
            return [by_slot[slot] for slot in range(size)]
        inputs = {name: blank(datatype_of(one), one.shape) for name, one in first.inputs.items()}
        inputs |= self._controls(0, 0, ready=False)
        return [
            by_slot.get(slot) or Request(dict(inputs), (), ticket=next(self._tickets))
            for slot in range(size)
        ]

    def new_state(self, response: Response) -> dict[str, Array]:
        """Return the response's state outputs, keyed by the inputs that they will come back as."""
        arrays = {}
        for state in self._states:
            if (array := response.outputs.get(state.output_name)) is None:
                continue
            datatype, expected = datatype_of(array), (*self._row, *state.dims)
            if datatype != state.datatype or not fits(array.shape, expected):
                raise ShoalError(
                    f"state output {state.output_name!r} is {datatype} {list(array.shape)}, "
                    f"but the configuration declares {state.datatype} {list(expected)}",
                    Code.INTERNAL,
                )
            arrays[state.input_name] = array
        return arrays

    def _initial_state(self, state: StateSpec, directory: Path) -> Array:
        shape = (*self._row, *state.initial_dims)
        if not state.data_file:
            return blank(state.datatype, shape)
        file = f"initial_state/{state.data_file}"
        return from_file(directory, file, state.input_name, state.datatype, shape)

    def _controls(self, sequence: int | str, flags: int, ready: bool) -> dict[str, Array]:
        on = {
            ControlKind.START: bool(flags & SEQUENCE_START),
            ControlKind.END: bool(flags & SEQUENCE_END),
            ControlKind.READY: ready,
        }
        arrays = {name: false_true[on[kind]] for name, kind, false_true in self._flag_controls}
        for control in self._id_controls:
            arrays[control.name] = self._id(sequence, control.datatype)
        return arrays

    def _id(self, sequence: int | str, datatype: str) -> Array:
        if datatype == BYTES:
            return self._control(str(sequence or "").encode(), BYTES)
        # As in Triton, a narrower datatype gets the id's low bits.
        whole = self._control(int(sequence) % 2**64, "UINT64")
        return read_only(whole.astype(DTYPES[datatype]))

    def _control(self, value: object, datatype: str) -> Array:
        return read_only(np.array([value], DTYPES[datatype]).reshape(*self._row, 1))

"""Writes the responses of a model with padding or sequences, and the state that they set."""

from collections.abc import Callable

from shoal.errors import ShoalError
from shoal.ipc.channel import ChannelClosedError
from shoal.ipc.messages.batches import SequenceState
from shoal.ipc.messages.inference import Infer, Reply
from shoal.ipc.shm.arena import Arena
from shoal.workers.backends.interface import Response
from shoal.workers.execution.adapter import BatchAdapter
from shoal.workers.outputs.writer import OutputWriter, write_tensors
from shoal.workers.process.failures import as_failure


class AdaptedWriter:
    """An `OutputWriter` that first trims a response and takes its sequence state out of it.

    Call `reply` with the link's lock held. A message that is given to `send_state` must reach the
    scheduler before the reply does.
    """

    def __init__(
        self,
        writer: OutputWriter,
        adapter: BatchAdapter,
        arena: Arena,
        send_state: Callable[[SequenceState], None],
    ) -> None:
        self._writer = writer
        self._adapter = adapter
        self._arena = arena
        self._send_state = send_state

    def reply(self, infer: Infer, response: Response | ShoalError) -> Reply:
        if not isinstance(response, Response):
            return self._writer.reply(infer, response)
        wanted = infer.outputs or response.outputs
        shapes = {tensor.name: tensor.shape for tensor in infer.inputs}
        try:
            response, arrays = self._adapter.finish(response, wanted, shapes)
            # The state gets a block of its own. Otherwise a sequence, which holds its state, would
            # keep its last outputs in memory too.
            state = write_tensors(arrays, self._arena)
        except ChannelClosedError:
            raise
        except Exception as error:
            return self._writer.reply(infer, as_failure(error).as_error())
        reply = self._writer.reply(infer, response)
        if state and reply.failure is None:
            self._send_state(SequenceState(infer.ticket, state))
        elif state:
            # No message has named this block, so it is ours to free.
            self._arena.free(state[0].block)
        return reply

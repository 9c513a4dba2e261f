"""Writes the responses of a model that has an `Adapter`, and the state that they leave."""

from collections.abc import Callable

from shoal.errors import ShoalError
from shoal.ipc.channel import ChannelClosedError
from shoal.ipc.messages.batches import SequenceState
from shoal.ipc.messages.inference import Infer, Reply
from shoal.ipc.shm.arena import Arena
from shoal.workers.backends.interface import Response
from shoal.workers.execution.adapter import Adapter
from shoal.workers.outputs.writer import OutputWriter, write_tensors
from shoal.workers.process.failures import as_failure


class AdaptedWriter:
    """Call it with the link's lock held. What is given to `carry` must leave ahead of the reply."""

    def __init__(
        self,
        writer: OutputWriter,
        adapter: Adapter,
        arena: Arena,
        carry: Callable[[SequenceState], None],
    ) -> None:
        self._writer = writer
        self._adapter = adapter
        self._arena = arena
        self._carry = carry

    def reply(self, infer: Infer, response: Response | ShoalError) -> Reply:
        if not isinstance(response, Response):
            return self._writer.reply(infer, response)
        wanted = infer.outputs or response.outputs
        shapes = {tensor.name: tensor.shape for tensor in infer.inputs}
        try:
            response, arrays = self._adapter.finish(response, wanted, shapes)
            # A block of its own, so that a sequence does not hold on to its last outputs too.
            state = write_tensors(arrays, self._arena)
        except ChannelClosedError:
            raise
        except Exception as error:
            return self._writer.reply(infer, as_failure(error).as_error())
        reply = self._writer.reply(infer, response)
        if state and reply.failure is None:
            self._carry(SequenceState(infer.ticket, state))
        elif state:
            self._arena.free(state[0].block)  # It was never published.
        return reply

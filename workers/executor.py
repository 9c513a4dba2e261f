"""Runs one batch: views of the inputs, the backend, and the outputs into shared memory."""

import logging
from collections.abc import Callable
from time import monotonic_ns

from shoal.config.errors import Code, ShoalError
from shoal.config.model import ModelSpec
from shoal.config.shapes import reshape
from shoal.ipc.arena import Arena
from shoal.ipc.channel import ChannelClosedError
from shoal.ipc.messages import Done, Infer, Reply, Warn
from shoal.ipc.segments import SharedMemory
from shoal.ipc.tensors import read_array
from shoal.workers.backends import Backend, Request, Response
from shoal.workers.failures import as_failure
from shoal.workers.outputs import OutputWriter

logger = logging.getLogger(__name__)


class Executor:
    def __init__(
        self,
        backend: Backend,
        spec: ModelSpec,
        version: int,
        memory: SharedMemory,
        arena: Arena,
        strict_outputs: bool,
        warn: Callable[[Warn], None],
    ) -> None:
        self._backend = backend
        self._version = version
        self._read = memory.read
        self._writer = OutputWriter(spec, arena, strict_outputs, warn)
        self._all_outputs = tuple(tensor.name for tensor in spec.outputs)
        self._reshapes = {
            tensor.name: (tensor.dims, tensor.reshape)
            for tensor in spec.inputs
            if tensor.reshape is not None
        }

    def run(self, batch: list[Infer]) -> Done:
        done = self._run(batch)
        # Only now are the responses and any traceback gone, which may refer to the inputs.
        self._backend.release_inputs()
        return done

    def finalize(self) -> None:
        try:
            self._backend.finalize()
        except Exception:
            logger.exception("finalize raised an exception")

    def _run(self, batch: list[Infer]) -> Done:
        started_ns = monotonic_ns()
        try:
            requests = list(map(self._request, batch))
            read_ns = monotonic_ns()
            responses = self._backend.execute(requests)
            if len(responses) != len(requests):
                message = f"the backend gave {len(responses)} responses to {len(requests)} requests"
                raise ShoalError(message, Code.INTERNAL)
        except ChannelClosedError:
            raise
        except Exception as error:
            failure = as_failure(error)
            return Done([Reply(infer.id, [], self._version, failure) for infer in batch], True)
        executed_ns = monotonic_ns()
        replies = list(map(self._reply, batch, responses))
        output_ns = monotonic_ns() - executed_ns
        return Done(replies, False, read_ns - started_ns, executed_ns - read_ns, output_ns)

    def _request(self, infer: Infer) -> Request:
        inputs = {}
        for tensor in infer.inputs:
            shape = tensor.shape
            if tensor.name in self._reshapes:
                shape = reshape(shape, *self._reshapes[tensor.name])
            inputs[tensor.name] = read_array(self._read(tensor), tensor.datatype, shape)
        outputs = infer.outputs or self._all_outputs
        if (details := infer.details) is None:
            return Request(inputs, outputs, infer.rows)
        return Request(
            inputs,
            outputs,
            infer.rows,
            details.id,
            details.parameters,
            details.correlation_id,
            details.flags,
            details.timeout_us,
        )

    def _reply(self, infer: Infer, response: Response | ShoalError) -> Reply:
        if not isinstance(response, Response):
            return Reply(infer.id, [], self._version, as_failure(response))
        try:
            parameters = response.parameters and self._writer.sendable(response.parameters)
            wanted = infer.outputs or self._all_outputs
            outputs = self._writer.write(response.outputs, wanted, infer.rows)
        except ChannelClosedError:
            raise
        except Exception as error:
            return Reply(infer.id, [], self._version, as_failure(error))
        return Reply(infer.id, outputs, self._version, None, parameters)

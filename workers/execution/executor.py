"""Runs one batch: views of the inputs, the backend, and the outputs into shared memory."""

import logging
from collections.abc import Sequence
from time import monotonic_ns

from shoal.config.model import ModelSpec
from shoal.config.shapes import reshape
from shoal.errors import Code, ShoalError
from shoal.ipc.channel import ChannelClosedError
from shoal.ipc.messages.batches import BatchDone, SequenceState
from shoal.ipc.messages.inference import Infer
from shoal.ipc.shm.tensors import read_array
from shoal.workers.backends import Backend, Request
from shoal.workers.backends.interface import Later, Result
from shoal.workers.execution.adapted_outputs import AdaptedWriter
from shoal.workers.execution.adapter import Adapter
from shoal.workers.execution.ahead import NextBatch
from shoal.workers.outputs.writer import OutputWriter, Writer
from shoal.workers.process.exits import as_exception
from shoal.workers.process.failures import as_failure
from shoal.workers.streaming.streams import Streams

logger = logging.getLogger(__name__)


class Executor:
    def __init__(
        self,
        backend: Backend,
        spec: ModelSpec,
        adapter: Adapter,
        writer: OutputWriter,
        streams: Streams,
    ) -> None:
        self._backend = backend
        self._streams = streams
        self._link = streams.link
        self._adapter = adapter if adapter.needed else None
        self._carries: list[
            SequenceState
        ] = []  # Of the present batch. They leave with its `BatchDone`.
        self._writer: Writer = writer
        streams.writer, streams.instance = writer, backend.context.instance
        self._staging = writer.staging
        if spec.padding is None:  # An output that is trimmed has to be copied again anyway.
            streams.staging = writer.staging
        if adapter.needed:
            arena = self._link.arena
            self._writer = AdaptedWriter(writer, adapter, arena, self._carries.append)
            streams.writer = AdaptedWriter(writer, adapter, arena, self._link.send)
        self._errors: list[str] = []  # Of the present batch.
        self._batches = 0
        self._next = NextBatch(self._link)
        self._read = streams.link.memory.read
        self._all_outputs = tuple(tensor.name for tensor in spec.outputs)
        self._reshapes = {
            tensor.name: (tensor.dims, tensor.reshape)
            for tensor in spec.inputs
            if tensor.reshape is not None
        }

    def run(self, batch: list[Infer]) -> None:
        """Run it, and any that are sent ahead of time to follow it."""
        while batch:
            self._streams.batch = batch
            self._batches += 1
            done = self._run(batch)
            # Only now are the responses and any traceback gone, which may refer to the inputs.
            self._backend.release_inputs()
            if self._staging.unclaimed:
                self._staging.free_unclaimed()
            if self._errors and self._is_poisoned():
                return  # The scheduler ends this process, and takes the batch back.
            batch = self._next.take(self._batches) if self._next.expected else []
            done.continues = bool(batch)
            if self._carries:
                self._link.send_together([*self._carries, done])
                self._carries.clear()
            else:
                self._link.send(done)

    def finalize(self) -> None:
        try:
            self._backend.finalize()
        except (Exception, SystemExit):
            logger.exception("finalize raised an exception")

    def _run(self, batch: list[Infer]) -> BatchDone:
        done = BatchDone([])
        started_ns = read_ns = monotonic_ns()
        results: Sequence[Result]
        try:
            requests = list(map(self._request, batch))
            places = None
            if self._adapter is not None:
                requests, places = self._adapt(self._adapter, batch, requests)
            read_ns = monotonic_ns()
            results = self._backend.execute(requests)
            if len(results) != len(requests):
                message = f"the backend gave {len(results)} responses to {len(requests)} requests"
                raise ShoalError(message, Code.INTERNAL)
            if places is not None:  # Whatever a not-ready request got is dropped.
                results = list(map(results.__getitem__, places))
        except ChannelClosedError:
            raise
        except BaseException as error:
            results, done.raised = [as_failure(as_exception(error)).as_error()] * len(batch), True
        executed_ns = monotonic_ns()
        streams = self._streams
        with self._link.lock:
            for index, infer in enumerate(batch):
                result = results[index]
                reply = None if type(result) is Later else self._writer.reply(infer, result)
                done.replies.append(reply)
                if reply is not None and reply.failure is not None:
                    self._errors.append(reply.failure.message)
                if streams.open or result is Later.RESCHEDULED:
                    self._leave_batch(infer.ticket, result, done)
            streams.batch = []
            streams.cancelled.clear()
        done.input_ns, done.infer_ns = read_ns - started_ns, executed_ns - read_ns
        done.output_ns = monotonic_ns() - executed_ns
        return done

    def _is_poisoned(self) -> bool:
        errors, self._errors = self._errors, []
        return self._streams.report_poisoning(errors)

    def _adapt(
        self, adapter: Adapter, batch: list[Infer], requests: list[Request]
    ) -> tuple[list[Request], Sequence[int]]:
        states = [
            {t.name: read_array(self._read(t), t.datatype, t.shape) for t in infer.state or ()}
            for infer in batch
        ]
        return adapter.prepare(requests, states, [infer.slot for infer in batch])

    def _leave_batch(self, ticket: int, result: Result, done: BatchDone) -> None:
        if result is Later.RESCHEDULED:
            done.rescheduled += (ticket,)
        if result is not Later.STREAMED and (stream := self._streams.open.get(ticket)):
            stream.cancelled = True  # Any thread that still sends to it is wasting its time.
            stream.end()

    def _request(self, infer: Infer) -> Request:
        inputs = {}
        for tensor in infer.inputs:
            shape = tensor.shape
            if tensor.name in self._reshapes:
                shape = reshape(shape, *self._reshapes[tensor.name])
            inputs[tensor.name] = read_array(self._read(tensor), tensor.datatype, shape)
        outputs = infer.outputs or self._all_outputs
        if (details := infer.details) is None:
            return Request(inputs, outputs, infer.rows, ticket=infer.ticket)
        return Request(
            inputs,
            outputs,
            infer.rows,
            details.id,
            details.parameters,
            details.correlation_id,
            details.flags,
            details.timeout_us,
            infer.ticket,
            details.trace,
        )

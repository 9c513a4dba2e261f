"""The kinds of gRPC traffic, by the same rules as those of HTTP."""

import select
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from random import Random
from typing import ClassVar

import grpc
import numpy as np
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from bench.server import HOST
from bench.soak import answers
from bench.soak.answers import LARGE_BYTES, SMALL_BYTES, Answer, Question, RefusedError
from bench.soak.releases.oracle import Oracle
from bench.soak.subject import PATIENCE_S, SoakError, Subject

_OPTIONS = {
    "grpc.use_local_subchannel_pool": 1,  # A connection of its own.
    "grpc.enable_http_proxy": 0,
    "grpc.enable_retries": 0,
    "grpc.max_receive_message_length": -1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 200,
}
# The server compresses responses for any client that accepts it, so most clients do not.
_UNCOMPRESSED = {"grpc.compression_enabled_algorithms_bitset": 1}
# Nobody listens on the port while Gunicorn is being replaced.
_PATIENTLY = {"timeout": PATIENCE_S, "wait_for_ready": True}
_REFUSALS = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.INTERNAL, grpc.StatusCode.CANCELLED)


class GrpcClient:
    PROTOCOL = "gRPC"
    KINDS: ClassVar = {
        "unary": 6,
        "large": 1,
        "typed": 1,
        "compressed": 1,
        "multiplexed": 1,
        "cached": 2,
        "sequence": 1,
        "stream": 2,
        "pipeline": 2,
        "cancelled_unary": 1,
        "cancelled_stream": 1,
        "expired": 1,
        "abandoned_upload": 1,
    }

    def __init__(self, server: Subject, oracle: Oracle, random: Random) -> None:
        self._port = server.grpc_port
        self._oracle = oracle
        self._random = random
        self._channel: grpc.Channel | None = None

    def close(self) -> None:
        """The next request connects again."""
        if self._channel is not None:
            self._channel.close()
            self._channel = None

    def unary(self) -> None:
        question = answers.question(self._random, LARGE_BYTES)
        question.check(self._ask(question, {}))

    def large(self) -> None:
        question = answers.question(self._random, LARGE_BYTES, least_bytes=1 << 20)
        question.check(self._ask(question, {}))

    def typed(self) -> None:
        question = answers.costly_question(self._random)
        request = _request(question)
        request.inputs[0].contents.uint_contents.extend(request.raw_input_contents.pop())
        with self._service() as service:
            question.check(_answer(service.ModelInfer(request, **_PATIENTLY)))

    def compressed(self) -> None:
        """Both ways, on a connection of its own."""
        question = answers.compressible_question(self._random)
        compression = self._random.choice((grpc.Compression.Gzip, grpc.Compression.Deflate))
        with _connect(self._port, {}) as channel, _translated_errors():
            infer = GRPCInferenceServiceStub(channel).ModelInfer
            response = infer(_request(question), compression=compression, **_PATIENTLY)
        question.check(_answer(response))

    def multiplexed(self) -> None:
        """Calls whose frames interleave on one connection. Those not cancelled must be right."""
        questions = self._questions()
        with self._service() as service:
            calls = [service.ModelInfer.future(_request(one), **_PATIENTLY) for one in questions]
            for call in calls:
                if self._random.random() < 0.25:
                    call.cancel()
            for question, call in zip(questions, calls, strict=True):
                with suppress(grpc.FutureCancelledError):
                    question.check(_answer(call.result()))

    def cached(self) -> None:
        question = answers.favourite_question(self._random)
        question.check(self._ask(question, {}))

    def marked(self) -> None:
        """It has clients of its own, and so no weight in `KINDS`."""
        self._oracle.ask_and_check(self._random, self._ask)

    def sequence(self) -> None:
        answers.run_sequence(self._random, self._ask)

    def stream(self) -> None:
        """Requests to several models at once, which must be answered in their order."""
        questions = self._questions()
        with self._service() as service:
            responses = list(service.ModelStreamInfer(map(_request, questions), **_PATIENTLY))
        if len(responses) != len(questions):
            raise SoakError(f"a stream of {len(questions)} requests got {len(responses)} responses")
        for question, response in zip(questions, responses, strict=True):
            if not response.error_message:
                question.check(_answer(response.infer_response))
        if errors := [response.error_message for response in responses if response.error_message]:
            raise RefusedError(errors[0])

    def pipeline(self) -> None:
        data = answers.payload(self._random, SMALL_BYTES)
        checks, error = [], ""
        with self._service() as service:
            for response in service.ModelStreamInfer(iter([_to_pipeline(data)]), **_PATIENTLY):
                if response.error_message:
                    error = response.error_message
                else:
                    checks.append(_answer(response.infer_response).outputs["checks"].tolist())
        answers.check_pieces(data, checks, error)

    def cancelled_unary(self) -> None:
        request = _request(answers.question(self._random, LARGE_BYTES))
        with self._service() as service:
            self._leave(service.ModelInfer.future(request, **_PATIENTLY))

    def cancelled_stream(self) -> None:
        requests = [_to_pipeline(answers.payload(self._random, SMALL_BYTES))]
        requests += map(_request, self._questions())
        with self._service() as service:
            self._leave(service.ModelStreamInfer(iter(requests), **_PATIENTLY))

    def expired(self) -> None:
        """The deadline passes at any stage of the call. An answer that beats it must be right."""
        question = answers.question(self._random, LARGE_BYTES)
        timeout_s = self._random.choice((0.001, 0.005, 0.02))
        with suppress(TimeoutError), self._service() as service:
            request = _request(question)
            question.check(_answer(service.ModelInfer(request, timeout_s, wait_for_ready=True)))

    def abandoned_upload(self) -> None:
        """The connection ends in the middle of a message, because a relay passes only its start."""
        question = answers.question(self._random, LARGE_BYTES, least_bytes=1000)
        with (
            suppress(ConnectionRefusedError),  # Gunicorn is being replaced.
            socket.create_connection((HOST, self._port), PATIENCE_S) as server,
            socket.create_server((HOST, 0)) as listener,
            _connect(listener.getsockname()[1], _UNCOMPRESSED) as channel,
        ):
            infer = GRPCInferenceServiceStub(channel).ModelInfer
            call = infer.future(_request(question), **_PATIENTLY)
            listener.settimeout(PATIENCE_S)
            with listener.accept()[0] as client:
                _relay(client, server, self._random.randrange(question.data.size))
            call.cancel()

    def _leave(self, call: grpc.Future) -> None:
        """In mid-upload, while requests wait or run, or with replies unread."""
        time.sleep(self._random.choice((0, 0.001, 0.005, 0.02)))
        if self._random.random() < 0.3:
            self.close()
        else:
            call.cancel()

    def _questions(self) -> list[Question]:
        count = self._random.randint(1, 8)
        return [answers.question(self._random, LARGE_BYTES // count) for _ in range(count)]

    def _ask(self, question: Question, parameters: dict[str, int]) -> Answer:
        request = _request(question)
        for name, value in parameters.items():
            field = "bool_param" if isinstance(value, bool) else "int64_param"
            setattr(request.parameters[name], field, value)
        with self._service() as service:
            return _answer(service.ModelInfer(request, **_PATIENTLY))

    @contextmanager
    def _service(self) -> Iterator[GRPCInferenceServiceStub]:
        if self._channel is None:
            self._channel = _connect(self._port, _UNCOMPRESSED)
        with _translated_errors():
            yield GRPCInferenceServiceStub(self._channel)


def _connect(port: int, options: dict[str, int]) -> grpc.Channel:
    return grpc.insecure_channel(f"{HOST}:{port}", list((_OPTIONS | options).items()))


@contextmanager
def _translated_errors() -> Iterator[None]:
    """Raise a failed call's status as the kind of error that the soak judges it by."""
    try:
        yield
    except grpc.RpcError as error:
        if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
            raise TimeoutError from None
        kind = RefusedError if error.code() in _REFUSALS else SoakError
        raise kind(f"{error.code().name} {error.details()}") from None


def _relay(client: socket.socket, server: socket.socket, upload_bytes: int) -> None:
    """Pass bytes both ways until `upload_bytes` have gone to the server."""
    while upload_bytes:
        readable, _, _ = select.select([client, server], [], [], PATIENCE_S)
        if not readable:
            raise TimeoutError
        source = readable[0]
        data = source.recv(min(upload_bytes, 1 << 18))
        if not data:
            raise RefusedError("the connection was closed during an upload")
        if source is client:
            server.sendall(data)
            upload_bytes -= len(data)
        else:
            client.sendall(data)


def _request(question: Question) -> pb.ModelInferRequest:
    request = pb.ModelInferRequest(model_name=question.model)
    request.inputs.add(name="data", datatype="UINT8", shape=[1, question.data.size])
    request.raw_input_contents.append(question.data.tobytes())
    return request


def _to_pipeline(data: np.ndarray) -> pb.ModelInferRequest:
    request = _request(Question("pipeline", data))
    del request.inputs[0].shape[0]  # It takes no batches.
    return request


def _answer(response: pb.ModelInferResponse) -> Answer:
    outputs = {
        output.name: np.frombuffer(raw, answers.DTYPES[output.datatype]).reshape(output.shape)
        for output, raw in zip(response.outputs, response.raw_output_contents, strict=True)
    }
    return Answer(int(response.model_version), outputs)

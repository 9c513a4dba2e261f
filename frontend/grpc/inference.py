"""One `ModelInfer` call. It has no task: it is driven by its frames and by its reply."""

from collections.abc import Iterable

from shoal.frontend.grpc.framing import tensor_offset
from shoal.frontend.grpc.submission import InferenceService, Submission
from shoal.frontend.grpc.transport.call import GrpcCall
from shoal.frontend.grpc.transport.carrier import Carrier
from shoal.frontend.grpc.transport.head import CallHead
from shoal.frontend.inference.uploads import Upload


class UnaryInferCall(GrpcCall):
    __slots__ = ("_request", "_service")

    def __init__(
        self, service: InferenceService, carrier: Carrier, stream: int, head: CallHead
    ) -> None:
        GrpcCall.__init__(self, carrier, stream, head)  # `super` is slow before Python 3.12.
        self._request: Submission | None = None
        self._service = service

    def tensor_offset(self, start: bytes) -> int:
        return tensor_offset(start)

    def on_message(self, message: bytes | Upload, compressed: bool) -> None:
        service = self._service
        self._request = request = Submission(service, self, service.choose_encoder(self))
        request.start(self, message, compressed)

    def on_end(self, error: Exception | None) -> None:
        if (request := self._request) is not None:
            self._request = None
            request.cancel()

    def awaited(self) -> Iterable[str]:
        if self.ended:
            return ()
        return ("ModelInfer" if self._request is None else self._request.names.model,)

    def on_unreadable(self, request: Submission, error: Exception) -> None:
        self.fail(error)

    def on_begun(self, request: Submission, refusal: Exception | None) -> None:
        if refusal is not None:
            self.fail(refusal)

    def on_result(
        self, request: Submission, result: bytes | Exception, final: bool, credit_bytes: int
    ) -> None:
        if isinstance(result, bytes):
            self._request = None  # There is nothing left to cancel.
            self.respond(result)
        else:
            self.fail(result)

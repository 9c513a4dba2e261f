"""Follows a sampled request through this frontend."""

from random import randbytes
from time import monotonic_ns, time_ns
from typing import Final

from shoal.config.server.tracing import Tracing
from shoal.errors import ShoalError
from shoal.frontend.inference.codec.reply import EncodedReply
from shoal.frontend.inference.service import Respond
from shoal.frontend.parameters import Headers
from shoal.frontend.scheduler_client.session import Caller, Session
from shoal.frontend.tracing.export import Exporter
from shoal.frontend.tracing.sampling import Sample, Sampler
from shoal.frontend.tracing.spans import Span, identity, new_span_id, spans_of
from shoal.ipc.messages.inference import Infer, JobTimed, Reply, TracedInfer, TraceGranted
from shoal.ipc.reports.traces import TraceContext

MAX_TEXT: Final = 1024  # Characters of a client's text or of an error.


class Tracer:
    def __init__(self, tracing: Tracing, service: str) -> None:
        self.exporter = Exporter(tracing, service)
        self.uncounted: dict[int, Root] = {}  # By id, until the scheduler has decided on them.
        self._sampler = Sampler()
        self._session: Session | None = None

    def sample(self, session: Session, model: str, headers: Headers) -> "Root | None":
        sample = self._sampler.sample(session.catalog.tracing, model, headers)
        if sample is None:
            return None
        if session is not self._session:
            self._session, session.on_trace = session, self._receive
            self.uncounted.clear()
        return Root(self, session, model, sample)

    def _receive(self, message: JobTimed | TraceGranted) -> None:
        if isinstance(message, JobTimed):
            self.exporter.add(message.timing.context, spans_of(message.timing))
        elif (root := self.uncounted.pop(message.id, None)) and message.granted:
            root.grant()


class Root:
    """The span of a whole request. It stands in for the request's caller, to see how it ends."""

    def __init__(self, tracer: Tracer, session: Session, model: str, sample: Sample) -> None:
        parent, now_ns = sample.parent, monotonic_ns()
        trace_id, state = (parent.trace_id, parent.state) if parent else (randbytes(16), "")
        self._context = TraceContext(trace_id, new_span_id(), state, now_ns, time_ns() - now_ns)
        self._span = Span(
            "InferRequest",
            self._context.root_id,
            parent.span_id if parent else 0,
            now_ns,
            0,
            identity(model[:MAX_TEXT], None, ""),
        )
        self._tracer = tracer
        self._session = session
        self._model = model
        self._granted = not sample.counted
        self._request = 0
        self._caller: Caller | None = None

    def submit(self, infer: Infer, version: int) -> None:
        request_id = infer.details.id[:MAX_TEXT] if infer.details else ""
        self._span.attributes = identity(self._model, version, request_id)
        self._request = infer.id
        if not self._granted:
            self._tracer.uncounted[infer.id] = self
        self._session.send(
            TracedInfer(infer, self._context, None if self._granted else self._model)
        )

    def watch(self, caller: Caller) -> None:
        self._caller = caller
        self._session.expect(self._request, self)

    def noting_errors(self, respond: Respond) -> Respond:
        def note(result: EncodedReply | Exception) -> None:
            if isinstance(result, Exception):
                self._note(result)
            respond(result)

        return note

    def on_reply(self, reply: Reply) -> None:
        assert self._caller is not None
        if reply.failure is not None:
            self._note(reply.failure.as_error())
        try:
            self._caller.on_reply(reply)
        finally:
            if reply.final:
                self._end()

    def on_cancel(self) -> None:
        self.fail(ShoalError("the request was cancelled"))

    def fail(self, error: Exception) -> None:
        self._note(error)
        self._end()

    def grant(self) -> None:
        self._granted = True
        if self._span.ended_ns:
            self._export()

    def _note(self, error: Exception) -> None:
        message = error.message if isinstance(error, ShoalError) else "internal error"
        text = message[:MAX_TEXT].encode(errors="replace").decode()
        self._span.error = self._span.error or text or "it failed"

    def _end(self) -> None:
        self._caller = None  # Which may refer to this.
        if not self._span.ended_ns:
            self._span.ended_ns = monotonic_ns()
            if self._granted:
                self._export()

    def _export(self) -> None:
        self._tracer.exporter.add(self._context, [self._span])

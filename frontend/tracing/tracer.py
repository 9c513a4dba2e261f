"""Follows a sampled request through this frontend."""

from random import randbytes
from time import monotonic_ns, time_ns
from typing import Final

from shoal.config.server.tracing import Tracing
from shoal.errors import ShoalError
from shoal.frontend.inference.http_call import HttpInferCall
from shoal.frontend.parameters import Headers
from shoal.frontend.scheduler_client.session import ReplyReceiver, SchedulerSession
from shoal.frontend.tracing.export import SpanExporter
from shoal.frontend.tracing.sampling import Sampler, SamplingDecision
from shoal.frontend.tracing.spans import SpanData, model_attributes, new_span_id, spans_of
from shoal.ipc.messages.inference import Infer, JobTimed, Reply, TracedInfer, TraceGranted
from shoal.ipc.reports.traces import TraceContext

MAX_TEXT_CHARACTERS: Final = 1024  # A client's text, or an error, is cut to this length.


class Tracer:
    """Starts the root span of each sampled request, and exports the spans that have ended."""

    def __init__(self, tracing: Tracing, service: str) -> None:
        self._exporter = SpanExporter(tracing, service)
        self._sampler = Sampler()
        self._session: SchedulerSession | None = None
        # Both are keyed by request id.
        self._running: dict[int, RootSpan] = {}
        self._awaiting_grant: dict[int, RootSpan] = {}

    def sample(self, session: SchedulerSession, model: str, headers: Headers) -> "RootSpan | None":
        """Start a root span if this request is to be traced."""
        decision = self._sampler.sample(session.catalog.tracing, model, headers)
        if decision is None:
            return None
        if session is not self._session:  # Request ids start again with each session.
            self._session = session
            session.set_trace_observer(self)
            self._running.clear()
            self._awaiting_grant.clear()
        return RootSpan(self, session, model, decision)

    def track(self, request: int, root: "RootSpan", needs_grant: bool) -> None:
        self._running[request] = root
        if needs_grant:
            self._awaiting_grant[request] = root

    def untrack(self, request: int) -> None:
        """Forget a request that has ended. Its span may still be waiting for the grant."""
        self._running.pop(request, None)

    def export(self, context: TraceContext, span: SpanData) -> None:
        self._exporter.add(context, [span])

    def close(self) -> None:
        self._exporter.close()

    def on_trace_message(self, message: JobTimed | TraceGranted) -> None:
        if isinstance(message, JobTimed):
            self._exporter.add(message.timing.context, spans_of(message.timing))
            return
        root = self._awaiting_grant.pop(message.id, None)
        if root is not None and message.granted:
            root.grant()

    def on_cancel(self, request: int) -> None:
        if (root := self._running.get(request)) is not None:
            root.fail(ShoalError("the request was cancelled"))


class RootSpan:
    """The span of a whole request, as the frontend sees it.

    It takes the place of the request's receiver and passes each reply on, in order to see how the
    request ends. It is exported once it has ended and, if it needs a grant, has been granted.
    """

    def __init__(
        self, tracer: Tracer, session: SchedulerSession, model: str, decision: SamplingDecision
    ) -> None:
        parent, now_ns = decision.parent, monotonic_ns()
        trace_id, state = (parent.trace_id, parent.state) if parent else (randbytes(16), "")
        self._context = TraceContext(trace_id, new_span_id(), state, now_ns, time_ns() - now_ns)
        self._span = SpanData(
            "InferRequest",
            self._context.root_id,
            parent.span_id if parent else 0,
            now_ns,
            0,
            model_attributes(model[:MAX_TEXT_CHARACTERS], None, ""),
        )
        self._tracer = tracer
        self._session = session
        self._model = model
        self._granted = not decision.counted
        self._request = 0
        self._receiver: ReplyReceiver | None = None

    def submit(self, infer: Infer, version: int) -> None:
        """Send the request with its trace context, so that the scheduler times it."""
        request_id = infer.details.id[:MAX_TEXT_CHARACTERS] if infer.details else ""
        self._span.attributes = model_attributes(self._model, version, request_id)
        self._request = infer.id
        self._tracer.track(infer.id, self, needs_grant=not self._granted)
        self._session.send(
            TracedInfer(infer, self._context, None if self._granted else self._model)
        )

    def watch(self, receiver: ReplyReceiver) -> None:
        """Intercept the replies that would go to `receiver`."""
        self._receiver = receiver
        self._session.expect(self._request, self)

    def on_reply(self, reply: Reply) -> None:
        receiver = self._receiver
        assert receiver is not None
        if reply.failure is not None:
            self.note_error(reply.failure.as_error())
        try:
            receiver.on_reply(reply)
        finally:
            if isinstance(receiver, HttpInferCall) and receiver.task is not None:
                receiver.task.add_done_callback(lambda _: self._end())  # Encoding may yet fail.
            elif reply.final:
                self._end()

    def fail(self, error: Exception) -> None:
        self.note_error(error)
        self._end()

    def grant(self) -> None:
        self._granted = True
        if self._span.ended_ns:
            self._tracer.export(self._context, self._span)

    def note_error(self, error: Exception) -> None:
        message = error.message if isinstance(error, ShoalError) else "internal error"
        text = message[:MAX_TEXT_CHARACTERS].encode(errors="replace").decode()
        self._span.error = self._span.error or text or "it failed"

    def _end(self) -> None:
        self._receiver = None  # The receiver may refer back to this span.
        if not self._span.ended_ns:
            self._tracer.untrack(self._request)
            self._span.ended_ns = monotonic_ns()
            if self._granted:
                self._tracer.export(self._context, self._span)

"""Passes finished spans to OpenTelemetry, which sends them in batches from its own thread."""

import logging
import re
import threading
from collections.abc import Mapping
from typing import Final

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

import shoal
from shoal.config.server.tracing import Tracing
from shoal.frontend.tracing.sampling import read_state
from shoal.frontend.tracing.spans import SpanData
from shoal.ipc.reports.traces import TraceContext

logger = logging.getLogger(__name__)

FLUSH_LIMIT_S: Final = 2.0

_SCOPE: Final = InstrumentationScope("shoal", shoal.__version__)
_SAMPLED: Final = TraceFlags(TraceFlags.SAMPLED)
_UNSET: Final = Status(StatusCode.UNSET)


def _hide_query(record: logging.LogRecord) -> bool:
    """Remove the query, which may hold a token, from URLs in the library's log messages."""
    record.msg, record.args = re.sub(r"\?\S+", "?...", record.getMessage()), None
    return True


class SpanExporter:
    """Converts spans to OpenTelemetry's types, and queues them for the collector."""

    def __init__(self, tracing: Tracing, service: str) -> None:
        logging.getLogger(OTLPSpanExporter.__module__).addFilter(_hide_query)
        given = dict(entry.split("=", 1) for entry in tracing.resources)
        from_variables: Mapping[str, object] = OTELResourceDetector().detect().attributes
        if SERVICE_NAME not in from_variables:
            given.setdefault(SERVICE_NAME, service)
        self._resource = Resource.create(given)
        queue_size = tracing.batching["bsp_max_queue_size"]
        self._processor = BatchSpanProcessor(
            OTLPSpanExporter(tracing.url or None),
            max_queue_size=queue_size,
            schedule_delay_millis=tracing.batching["bsp_schedule_delay"],
            max_export_batch_size=min(tracing.batching["bsp_max_export_batch_size"], queue_size),
        )

    def add(self, context: TraceContext, spans: list[SpanData]) -> None:
        """Queue spans without waiting. If the queue is full, the oldest spans are dropped."""
        trace_id, state = int.from_bytes(context.trace_id), read_state(context.state)

        def time_of_day_ns(monotonic_ns: int) -> int:
            # The scheduler reads its clock once a turn, which may be before the request was sent.
            return context.epoch_ns + max(monotonic_ns, context.started_ns)

        for span in spans:
            is_root = span.id == context.root_id
            parent = SpanContext(trace_id, span.parent_id, is_root, _SAMPLED, state)
            finished = ReadableSpan(
                span.name,
                SpanContext(trace_id, span.id, False, _SAMPLED, state),
                parent if span.parent_id else None,
                self._resource,
                span.attributes,
                [Event(name, None, time_of_day_ns(at_ns)) for name, at_ns in span.events.items()],
                kind=SpanKind.SERVER if is_root else SpanKind.INTERNAL,
                status=Status(StatusCode.ERROR, span.error) if span.error else _UNSET,
                start_time=time_of_day_ns(span.started_ns),
                end_time=time_of_day_ns(span.ended_ns),
                instrumentation_scope=_SCOPE,
            )
            self._processor.on_end(finished)

    def close(self) -> None:
        """Send what is queued. The library alone would wait 30 s for a receiver that is down."""
        flush = threading.Thread(target=self._processor.shutdown, name="traces", daemon=True)
        flush.start()
        flush.join(FLUSH_LIMIT_S)
        if flush.is_alive():
            logger.warning("gave up sending the last spans after %g s", FLUSH_LIMIT_S)

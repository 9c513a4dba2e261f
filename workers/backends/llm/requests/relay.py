"""Sends each request's responses from the engine to its stream, and counts its tokens."""

import math
import threading
import time
from contextlib import suppress
from typing import Final

import numpy as np

from shoal.errors import Code, ShoalError
from shoal.ipc.channel import ChannelClosedError
from shoal.ipc.reports.metrics import Family, MetricKind
from shoal.workers.backends.interface import Response, Stream
from shoal.workers.backends.joining import Tensors
from shoal.workers.backends.llm.process.supervisor import EngineProcess
from shoal.workers.backends.llm.requests.engine_request import EngineRequest
from shoal.workers.backends.llm.requests.tensors import RequestFormat
from shoal.workers.meters import Meter, Meters
from shoal.workers.process.failures import as_failure

CANCEL_INTERVAL_S: Final = 0.05
_BOUNDS_S: Final = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, math.inf)


class TokenMetrics:
    """The metrics `shoal_llm_*`: time to first token, and tokens in and out."""

    def __init__(self, meters: Meters, model: str, version: int) -> None:
        labels = (("model", model), ("version", str(version)))

        def meter(name: str, description: str, bounds: tuple[float, ...] = ()) -> Meter:
            kind = MetricKind.HISTOGRAM if bounds else MetricKind.COUNTER
            family = meters.family(Family(f"shoal_llm_{name}", kind, description))
            return meters.meter(family, labels, bounds)

        self._first_token = meter(
            "time_to_first_token_seconds",
            "Time from a request's reaching its worker to its first token",
            _BOUNDS_S,
        )
        self._inputs = meter("input_tokens_total", "Tokens in prompts")
        self._outputs = meter("output_tokens_total", "Tokens generated")

    def count(self, engine_request: EngineRequest) -> None:
        """Count a request that has ended. An update for each token would double the messages."""
        if engine_request.first_token_s is not None:
            self._first_token.observe(engine_request.first_token_s)
        self._inputs.add(engine_request.input_tokens or 0)
        self._outputs.add(engine_request.output_tokens)


class ResponseRelay:
    """Runs each request on a thread of its own, so that a slow reader delays nobody else.

    The scheduler's limit on open streams also limits the number of these threads.
    """

    def __init__(self, process: EngineProcess, metrics: TokenMetrics, batched: bool) -> None:
        self._process = process
        self._metrics = metrics
        self._batched = batched
        self._open: dict[EngineRequest, Stream] = {}
        self._opened = threading.Event()
        threading.Thread(target=self._forward_cancellations, name="cancels", daemon=True).start()

    def start(
        self, request_format: RequestFormat, engine_request: EngineRequest, stream: Stream
    ) -> None:
        threading.Thread(
            target=self._run, args=(request_format, engine_request, stream), daemon=True
        ).start()

    def _run(
        self, request_format: RequestFormat, engine_request: EngineRequest, stream: Stream
    ) -> None:
        self._open[engine_request] = stream
        self._opened.set()
        with suppress(ChannelClosedError):  # The scheduler has gone, which the main thread reports.
            last = self._send_all_but_last(request_format, engine_request, stream)
            del self._open[engine_request]
            self._metrics.count(engine_request)
            stream.send(last, final=True)

    def _send_all_but_last(
        self, request_format: RequestFormat, engine_request: EngineRequest, stream: Stream
    ) -> Response | ShoalError | None:
        """Stream the responses, and return the last one or the error, for the caller to send."""
        try:
            for outputs, final in request_format.responses(engine_request):
                if final:
                    return self._response(outputs)
                stream.send(self._response(outputs), final=False)
        except ChannelClosedError:
            raise
        except Exception as error:
            if not stream.cancelled:
                failure = as_failure(error).as_error()
                if failure.code is not Code.INVALID_ARG:
                    # If the engine is lost, the scheduler must learn that before the client gets
                    # this error, because the client may try again at once.
                    self._process.resign_if_lost(after_failure=True)
                return failure
        return None

    def _response(self, outputs: Tensors | None) -> Response | None:
        if outputs is not None and self._batched:
            outputs = {name: array[np.newaxis] for name, array in outputs.items()}
        return None if outputs is None else Response(outputs)

    def _forward_cancellations(self) -> None:
        """Interrupt the requests whose clients have gone.

        A request's own thread cannot notice that while it is blocked, waiting for a token.
        """
        while self._opened.wait():
            self._opened.clear()
            while self._open:
                time.sleep(CANCEL_INTERVAL_S)
                for engine_request, stream in self._open.copy().items():
                    if stream.cancelled:
                        engine_request.interrupt()

"""Carries each generation from the engine to its stream.

Each has a thread, so a slow reader holds up only its own. The scheduler limits how many there are.
"""

import threading
import time
from contextlib import suppress
from typing import Final

import numpy as np

from shoal.errors import Code, ShoalError
from shoal.ipc.channel import ChannelClosedError
from shoal.workers.backends.interface import Response, Stream
from shoal.workers.backends.llm.generation import Generation
from shoal.workers.backends.llm.metrics import TokenMetrics
from shoal.workers.backends.llm.process import EngineProcess
from shoal.workers.backends.llm.tensors import Form, Outputs
from shoal.workers.process.failures import as_failure

CANCEL_INTERVAL_S: Final = 0.05


class Relay:
    def __init__(self, process: EngineProcess, metrics: TokenMetrics, batched: bool) -> None:
        self._process = process
        self._metrics = metrics
        self._batched = batched
        self._open: dict[Generation, Stream] = {}
        self._opened = threading.Event()
        threading.Thread(target=self._pass_on_cancels, name="cancels", daemon=True).start()

    def start(self, form: Form, generation: Generation, stream: Stream) -> None:
        threading.Thread(target=self._run, args=(form, generation, stream), daemon=True).start()

    def _run(self, form: Form, generation: Generation, stream: Stream) -> None:
        self._open[generation] = stream
        self._opened.set()
        with suppress(ChannelClosedError):  # The main thread reports it.
            last = self._all_but_last(form, generation, stream)
            del self._open[generation]
            self._metrics.count(generation)
            stream.send(last, final=True)

    def _all_but_last(
        self, form: Form, generation: Generation, stream: Stream
    ) -> Response | ShoalError | None:
        try:
            for outputs, final in form.responses(generation):
                if final:
                    return self._response(outputs)
                stream.send(self._response(outputs), final=False)
        except ChannelClosedError:
            raise
        except Exception as error:
            if not stream.cancelled:
                failure = as_failure(error).as_error()
                if failure.code is not Code.INVALID_ARG:
                    # If so, the scheduler is to hear first: the client may ask again at once.
                    self._process.leave_if_lost(suspect=True)
                return failure
        return None

    def _response(self, outputs: Outputs | None) -> Response | None:
        if outputs is not None and self._batched:
            outputs = {name: array[np.newaxis] for name, array in outputs.items()}
        return None if outputs is None else Response(outputs)

    def _pass_on_cancels(self) -> None:
        """A request that waits its turn in the engine has no token to wake its own thread."""
        while self._opened.wait():
            self._opened.clear()
            while self._open:
                time.sleep(CANCEL_INTERVAL_S)
                for generation, stream in self._open.copy().items():
                    if stream.cancelled:
                        generation.interrupt()

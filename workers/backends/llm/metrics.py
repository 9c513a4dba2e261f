"""Time to first token, and tokens in and out, whichever way a request came in."""

import math
from typing import Final

from shoal.ipc.reports.metrics import Family, MetricKind
from shoal.workers.backends.llm.generation import Generation
from shoal.workers.meters import Meter, Meters

_BOUNDS_S: Final = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, math.inf)


class TokenMetrics:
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

    def count(self, generation: Generation) -> None:
        """Once, when it has ended: an update for each token would double a stream's messages."""
        if generation.first_token_s is not None:
            self._first_token.observe(generation.first_token_s)
        self._inputs.add(generation.input_tokens or 0)
        self._outputs.add(generation.output_tokens)

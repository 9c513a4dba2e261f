"""The CPU time that the scheduler's core spends on a request to an ensemble, with each engine.

`GraphFlow` can run any ensemble. `DirectFlow` runs only the usual kind, and is kept for its speed.
The exit status is 1 if it no longer saves a tenth, in which case it should be removed.
"""

import statistics
import sys
import time
from contextlib import nullcontext
from unittest.mock import patch

from shoal.scheduler.core.ensembles import ensemble as ensemble_module
from shoal.scheduler.core.ensembles.graph_flow import GraphFlow
from tests.support.core.rig import FRONTEND
from tests.support.core.tied_models import chain

ROUNDS = 9
REQUESTS = 2000
LEAST_SAVING = 0.1


def as_graph_flow(job, binding, context, plan):
    return GraphFlow(job, binding, context, None)


def core_microseconds(use_graph_flow: bool) -> float:
    """For one request to a chain of two steps. The time of the simulated peers is left out."""
    rig, total_ns = chain(), 0

    def timed(method):
        def call(*arguments):
            nonlocal total_ns
            started_ns = time.thread_time_ns()
            result = method(*arguments)
            total_ns += time.thread_time_ns() - started_ns
            return result

        return call

    rig.core.handle, rig.core.advance = timed(rig.core.handle), timed(rig.core.advance)
    replaced = patch.object(ensemble_module, "DirectFlow", as_graph_flow)
    with replaced if use_graph_flow else nullcontext():
        for _ in range(REQUESTS):
            request = rig.send()
            for model in "ab":
                rig.answer(model)
            rig.tell(FRONTEND, released=[one.block for one in rig.replies[request].outputs])
    assert list(rig.results.values()) == ["ok"] * REQUESTS
    return total_ns / REQUESTS / 1000


def main() -> int:
    rounds = [(core_microseconds(False), core_microseconds(True)) for _ in range(ROUNDS)]
    direct, graph = (statistics.median(side) for side in zip(*rounds, strict=True))
    print(f"DirectFlow {direct:.0f} us, GraphFlow {graph:.0f} us, ratio {direct / graph:.2f}")
    return int(direct > (1 - LEAST_SAVING) * graph)


if __name__ == "__main__":
    sys.exit(main())

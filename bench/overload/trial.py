"""One offered load on one server: the arrivals, and the figures that the replies come to."""

import json
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from bench.faults.cases import DEADLINE_CAPACITY
from bench.faults.wire import http_request
from bench.overload.generator import Call, offer
from bench.server import Server, machine_cpu_seconds

MODEL = "deadline"
DEADLINE_MS = 100
# Load that is not counted. A queue that is still filling, or already emptying, flatters a server.
LEAD_S, TAIL_S = 1.0, 0.2
LAG_LIMIT_MS = 5


@dataclass(frozen=True)
class Point:
    """Rates are shares of capacity. Times count from when a request was due to be sent."""

    load: float  # What was asked for.
    offered: float  # What the random arrivals came to.
    goodput: float  # Right answers within the deadline.
    late: float  # Right answers after it.
    refused: float
    p50_ms: float
    p99_ms: float
    refusal_p50_ms: float
    refusal_p99_ms: float
    lag_p99_ms: float  # How late the generator sent.
    other_cores: float  # CPU taken by neither the server nor the generator.
    failures: int  # Neither a right answer nor a 503, in the uncounted load too.

    @property
    def fell_behind(self) -> bool:
        return self.lag_p99_ms > LAG_LIMIT_MS


def measure(server: Server, load: float, timeout_ms: int, seconds: float, seed: int) -> Point:
    calls = _poisson_calls(load * DEADLINE_CAPACITY, LEAD_S + seconds + TAIL_S, timeout_ms, seed)
    server.wait_until_idle()
    start_s, others_before_s = time.monotonic(), _others_cpu_seconds(server)
    offer(server.port, calls)
    others_s = _others_cpu_seconds(server) - others_before_s
    other_cores = max(0.0, others_s) / (time.monotonic() - start_s)

    counted = [call for call in calls if LEAD_S <= call.due_s < LEAD_S + seconds]
    answers_ms = [(call.ended_s - call.due_s) * 1000 for call in counted if _is_right(call)]
    refusals_ms = [(call.ended_s - call.due_s) * 1000 for call in counted if call.status == 503]
    in_time = sum(latency_ms <= DEADLINE_MS for latency_ms in answers_ms)
    capacity = DEADLINE_CAPACITY * seconds
    return Point(
        load=load,
        offered=len(counted) / capacity,
        goodput=in_time / capacity,
        late=(len(answers_ms) - in_time) / capacity,
        refused=len(refusals_ms) / capacity,
        p50_ms=_percentile(answers_ms, 50),
        p99_ms=_percentile(answers_ms, 99),
        refusal_p50_ms=_percentile(refusals_ms, 50),
        refusal_p99_ms=_percentile(refusals_ms, 99),
        lag_p99_ms=_percentile([(call.sent_s - call.due_s) * 1000 for call in counted], 99),
        other_cores=other_cores,
        failures=sum(call.status != 503 and not _is_right(call) for call in calls),
    )


def _poisson_calls(rate: float, seconds: float, timeout_ms: int, seed: int) -> list[Call]:
    random = Random(seed)
    calls: list[Call] = []
    due_s = 0.0
    while (due_s := due_s + random.expovariate(rate)) < seconds:
        id = len(calls) + 1
        tensor = {"name": "id", "datatype": "INT64", "shape": [1, 1], "data": [id]}
        body = {"id": str(id), "inputs": [tensor], "parameters": {"timeout": timeout_ms * 1000}}
        request = http_request("POST", f"/v2/models/{MODEL}/infer", json.dumps(body).encode())
        calls.append(Call(id, request, due_s))
    return calls


def _is_right(call: Call) -> bool:
    if call.status != 200:
        return False
    try:
        reply = json.loads(call.body)
        answer = reply["outputs"][0]["data"][0]
        return bool(answer == 2 * call.id + 1 and reply["id"] == str(call.id))
    except (ValueError, LookupError, TypeError):
        return False


def _percentile(values: Sequence[float], percent: int) -> float:
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1] if values else math.nan


def _others_cpu_seconds(server: Server) -> float:
    return machine_cpu_seconds() - server.cpu_seconds() - time.process_time()

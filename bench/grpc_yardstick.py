"""Compare Triton and Shoal on ModelInfer over gRPC. Ratios are medians of paired rounds."""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from tritonclient.grpc import service_pb2

from bench.h2load import GrpcRound, Load, measure
from bench.server import HOST, BenchmarkError, Server, free_ports, start_server
from bench.workloads import HERE, Floats
from bench.yardstick import COLUMNS, locked, paired_ratios, positive, summarise

SERVICE = "/inference.GRPCInferenceService"
CALL_LIMIT_S = 20
CHECKED_CALLS = 16
SERVERS = ("Triton", "Shoal")
RATIOS = "Shoal/Triton"
TABLE = COLUMNS | {"h2load_cores": ("h2load cores", 2)}
COMPARED = ["requests_per_s", "p50_ms", "p99_ms", "cpu_us_per_request"]


@dataclass(frozen=True)
class Workload:
    model: str
    shape: tuple[int, ...]
    answer: Callable[[Floats], Floats]
    connections: int
    streams: int  # Calls in flight on each connection.


_tiny = partial(Workload, "tiny", (1, 16), lambda x: x * 2)
_image = partial(
    Workload, "image", (1, 3, 224, 224), lambda x: x.reshape(1, -1)[:, :150_000:150] * 2
)
WORKLOADS = {
    "tiny-1": _tiny(connections=1, streams=1),
    "tiny-64": _tiny(connections=64, streams=1),
    "tiny-64-multiplexed": _tiny(connections=1, streams=64),
    "image-8": _image(connections=8, streams=1),
    "image-8-multiplexed": _image(connections=1, streams=8),
}


def call(server: Server, method: str, request: bytes) -> bytes:
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(f"{HOST}:{server.grpc_port}", options) as channel:
        return channel.unary_unary(f"{SERVICE}/{method}")(request, timeout=CALL_LIMIT_S)


def is_ready(server: Server, model: str) -> bool:
    request = service_pb2.ModelReadyRequest(name=model).SerializeToString()
    try:
        return service_pb2.ModelReadyResponse.FromString(call(server, "ModelReady", request)).ready
    except grpc.RpcError:
        return False


def encode(model: str, x: Floats) -> bytes:
    request = service_pb2.ModelInferRequest(model_name=model, raw_input_contents=[x.tobytes()])
    request.inputs.add(name="x", datatype="FP32", shape=x.shape)
    return request.SerializeToString()


def verify(server: Server, requests: list[bytes], answers: list[Floats]) -> int:
    """Send different requests at once, and check each reply. Return the size of the first."""
    try:
        with ThreadPoolExecutor(len(requests)) as pool:
            replies = list(pool.map(partial(call, server, "ModelInfer"), requests))
    except grpc.RpcError as error:
        raise BenchmarkError(f"no usable reply: {error.code().name}: {error.details()}") from error
    for message, y in zip(replies, answers, strict=True):
        reply = service_pb2.ModelInferResponse.FromString(message)
        outputs = [(one.name, one.datatype, tuple(one.shape)) for one in reply.outputs]
        if outputs != [("y", "FP32", y.shape)] or list(reply.raw_output_contents) != [y.tobytes()]:
            raise BenchmarkError(f"wrong reply: {str(reply)[:300]}")
    return len(replies[0])


def run_workload(workload: Workload, options: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """Return each server's summary by its name, and the ratios between the two."""
    commands = {"Triton": options.triton, "Shoal": options.shoal}
    model = workload.model
    inputs = list(np.random.default_rng(0).random((CHECKED_CALLS, *workload.shape), np.float32))
    requests = [encode(workload.model, x) for x in inputs]
    answers = [workload.answer(x) for x in inputs]
    ports = free_ports(options.first_port)
    with ExitStack() as stack:
        servers, ready_s, loads = {}, {}, {}
        for name, command in commands.items():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="yardstick-")))
            repository = shutil.copytree(HERE / "models" / model, folder / "models" / model).parent
            with locked(options.lock):
                server = start_server(command, repository, model, ports, {})
                servers[name] = stack.enter_context(closing(server))
                ready_s[name] = server.wait_until(partial(is_ready, server, model))
            loads[name] = Load(
                url=f"http://{HOST}:{server.grpc_port}{SERVICE}/ModelInfer",
                request=requests[0],
                reply_size_bytes=verify(server, requests, answers),
                connections=workload.connections,
                streams=workload.streams,
                folder=folder,
            )

        rounds: dict[str, list[GrpcRound]] = {name: [] for name in SERVERS}
        order = list(SERVERS)
        for _ in range(options.rounds):
            with locked(options.lock):
                for name in order:
                    rounds[name].append(measure(servers[name], loads[name], options.seconds))
            order.reverse()  # A B, B A, ...: a steady drift favours neither.
        for server in servers.values():
            verify(server, requests, answers)
    result = {name: summarise(rounds[name], ready_s[name], model) for name in SERVERS}
    return result | {RATIOS: paired_ratios(result["Shoal"], result["Triton"], COMPARED)}


def print_row(workload: str, server: str, cells: list[str]) -> None:
    print(f"{workload:<21}{server:<13}" + "".join(f"{cell:>13}" for cell in cells), flush=True)


def print_result(workload: str, result: dict[str, dict[str, Any]]) -> None:
    for name in SERVERS:
        cells = [f"{result[name][key]:.{places}f}" for key, (_, places) in TABLE.items()]
        print_row(workload, name, cells)
    print_row(workload, RATIOS, [f"{ratio:.2f}x" for ratio in result[RATIOS].values()])


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.grpc_yardstick", description=__doc__)
    add = parser.add_argument
    add("--triton", required=True, metavar="COMMAND")
    add("--shoal", required=True, metavar="COMMAND")
    add("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="default: all")
    add("--seconds", type=positive, default=2, help="rough length of a round (default: 2)")
    add("--rounds", type=positive, default=5, help="rounds per server (default: 5)")
    add("--json", action="store_true", help="print JSON, with every round, instead of a table")
    add("--first-port", type=positive, default=19300, help="default: 19300")
    add("--lock", type=Path, metavar="FILE", help="hold flock(2) on FILE while timing")
    options = parser.parse_args()
    if not shutil.which("h2load"):
        parser.error("h2load is not installed; Debian has it in nghttp2-client")
    return options


def main() -> int:
    options = parse_options()
    if not options.json:
        print_row("workload", "server", [heading for heading, _ in TABLE.values()])
    results: dict[str, dict[str, Any]] = {}
    failed = False
    for name in options.workload:
        try:
            results[name] = run_workload(WORKLOADS[name], options)
        except (BenchmarkError, OSError) as error:
            print(f"{name}: {error}", file=sys.stderr)
            results[name], failed = {"error": str(error)}, True
            continue
        failed |= any(results[name][server]["failures"] for server in SERVERS)
        if not options.json:
            print_result(name, results[name])
    if options.json:
        commands = {"Triton": options.triton, "Shoal": options.shoal}
        report = {"commands": commands, "seconds": options.seconds, "workloads": results}
        print(json.dumps(report, indent=2))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

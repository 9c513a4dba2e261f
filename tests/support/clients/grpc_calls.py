"""Plain gRPC calls to a test's server, with no retries, and orders for probes (tests/system)."""

import json
import threading
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import grpc
from tritonclient.grpc import service_pb2 as pb

from tests.support.server import LIMIT_S, ending, wait_for
from tests.support.servers.probes import later

SERVICE = "/inference.GRPCInferenceService"


def channel(url, credentials=None, options=()):
    """One with a connection of its own."""
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0), *options]
    if credentials:
        return grpc.secure_channel(url, credentials, options)
    return grpc.insecure_channel(url, options)


def outcome(channel, path, data=b"", metadata=()):
    """The status and message of any kind of call. A stream of responses is left at its first."""
    path = path if path.startswith("/") else f"{SERVICE}/{path}"
    call = channel.stream_stream(path)(iter([data]), timeout=LIMIT_S, metadata=metadata)
    try:
        next(call, None)
    except grpc.RpcError as error:
        return error.code().name, error.details()
    call.cancel()
    return "OK", ""


def answers(url, call="ServerLive", data=b"", credentials=None):
    with channel(url, credentials) as client:
        return outcome(client, call, data)[0] == "OK"


def order(model, text="", **fields):
    request = pb.ModelInferRequest(model_name=model, **fields)
    tensor = request.inputs.add(name="order", datatype="BYTES", shape=[1, 1])
    tensor.contents.bytes_contents.append(text.encode())
    return request.SerializeToString()


def infer(channel, data, **options):
    """The one string of the first output."""
    reply = channel.unary_unary(f"{SERVICE}/ModelInfer")(data, timeout=LIMIT_S, **options)
    return pb.ModelInferResponse.FromString(reply).raw_output_contents[0][4:].decode()


def ask(channel, model, text="", **options):
    return SimpleNamespace(**json.loads(infer(channel, order(model, text), **options)))


@contextmanager
def load(url, data, clients=8, answer=lambda text: "OK"):
    """Call without pause. Yields a count of the answers and the failures."""
    tally, over, lock = Counter(), threading.Event(), threading.Lock()

    def call():
        with channel(url) as own:
            while not over.is_set():
                try:
                    key = answer(infer(own, data))
                except grpc.RpcError as error:
                    key = f"{error.code().name}: {error.details()}"
                    over.wait(0.01)
                with lock:
                    tally[key] += 1

    with ending([later(call) for _ in range(clients)], over):
        yield tally


def wait_for_more(tally, count=100):
    wanted = sum(tally.copy().values()) + count
    wait_for(lambda: sum(tally.copy().values()) >= wanted, "more calls")

"""Plain gRPC calls to a test's server, without retries."""

import json
import re
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import grpc
import psutil
from tritonclient.grpc import service_pb2 as pb

from tests.support.server import LIMIT_S, in_thread, stopping_callers, wait_for

SERVICE = "/inference.GRPCInferenceService"


def channel(url, credentials=None, options=()):
    """Return a channel that shares its connection with no other channel."""
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0), *options]
    if credentials:
        return grpc.secure_channel(url, credentials, options)
    return grpc.insecure_channel(url, options)


def outcome(channel, path, data=b"", metadata=()):
    """Make a call of any kind, and return its status and message.

    A stream of responses is cancelled after its first.
    """
    path = path if path.startswith("/") else f"{SERVICE}/{path}"
    call = channel.stream_stream(path)(iter([data]), timeout=LIMIT_S, metadata=metadata)
    try:
        next(call, None)
    except grpc.RpcError as error:
        return error.code().name, error.details()
    call.cancel()
    return "OK", ""


def answers(url, call="ServerLive", data=b"", credentials=None):
    """Return whether this call succeeds on a new connection."""
    with channel(url, credentials) as client:
        return outcome(client, call, data)[0] == "OK"


def action_request(model, text="", **fields):
    """Return a serialized request that tells a model of `action_models` what to do."""
    request = pb.ModelInferRequest(model_name=model, **fields)
    tensor = request.inputs.add(name="action", datatype="BYTES", shape=[1, 1])
    tensor.contents.bytes_contents.append(text.encode())
    return request.SerializeToString()


def infer(channel, data, **options):
    """Send a serialized request, and return the one string in its first output."""
    reply = channel.unary_unary(f"{SERVICE}/ModelInfer")(data, timeout=LIMIT_S, **options)
    return pb.ModelInferResponse.FromString(reply).raw_output_contents[0][4:].decode()


def ask(channel, model, text="", **options):
    """Have a model of `action_models` perform an action, and return its report."""
    return SimpleNamespace(**json.loads(infer(channel, action_request(model, text), **options)))


@contextmanager
def load(url, data, clients=8, answer=lambda text: "OK"):
    """Call from several clients without pause. Yield a live count of the answers and failures."""
    counts, over, lock = Counter(), threading.Event(), threading.Lock()

    def call():
        with channel(url) as own:
            while not over.is_set():
                try:
                    key = answer(infer(own, data))
                except grpc.RpcError as error:
                    key = f"{error.code().name}: {error.details()}"
                    over.wait(0.01)
                with lock:
                    counts[key] += 1

    with stopping_callers([in_thread(call) for _ in range(clients)], over):
        yield counts


def wait_for_more(counts, count=100):
    """Wait until the counter that `load` yields has grown by `count`."""
    wanted = sum(counts.copy().values()) + count
    wait_for(lambda: sum(counts.copy().values()) >= wanted, "more calls")


def sockets_of(process, port, status):
    """Return the process's sockets that are on this local port and in this state."""
    try:
        held = process.net_connections()
    except psutil.NoSuchProcess:  # A stopping frontend may exit just after it was listed.
        return []
    return [one for one in held if (one.laddr[1], one.status) == (port, status)]


def accepts_on(process, port):
    """Return whether the process's event loop watches a listener on this port.

    Holding the listener proves nothing, since a frontend inherits it long before it serves.
    """
    watched = set()
    with suppress(FileNotFoundError, ProcessLookupError):  # The process has exited.
        for info in Path(f"/proc/{process.pid}/fdinfo").iterdir():
            with suppress(FileNotFoundError):  # The descriptor was closed.
                # An epoll descriptor has such a line for each descriptor in its set.
                watched.update(map(int, re.findall(r"(?m)^tfd: +(\d+)", info.read_text())))
    return any(one.fd in watched for one in sockets_of(process, port, psutil.CONN_LISTEN))


def wait_for_listeners(server, count):
    """Wait until exactly `count` frontends accept gRPC connections, and return them."""
    accepting = []

    def enough():
        accepting[:] = [one for one in server.frontends() if accepts_on(one, server.grpc_port)]
        return len(accepting) == count

    wait_for(enough, f"{count} frontends to accept")
    return accepting

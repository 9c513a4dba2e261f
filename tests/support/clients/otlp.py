"""An OTLP/HTTP receiver on loopback, and a repository of models to trace."""

import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.server import HOST, LIMIT_S, wait_for

CLIENT_SPAN = "00f067aa0ba902b7"
_traces = count(1)


@dataclass
class Span:
    name: str
    trace: str
    id: str
    parent: str
    state: str
    start_ns: int
    end_ns: int
    attributes: dict
    resource: dict
    events: list
    error: str | None


def _values(pairs):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in pairs}


def _decode(body):
    for group in ExportTraceServiceRequest.FromString(body).resource_spans:
        for span in (span for scope in group.scope_spans for span in scope.spans):
            failed = span.status.code == span.status.STATUS_CODE_ERROR
            yield Span(
                span.name,
                span.trace_id.hex(),
                span.span_id.hex(),
                span.parent_span_id.hex(),
                span.trace_state,
                span.start_time_unix_nano,
                span.end_time_unix_nano,
                _values(span.attributes),
                _values(group.resource.attributes),
                [event.name for event in span.events],
                span.status.message if failed else None,
            )


class Receiver:
    """Collects the spans that a server exports.

    While the event `answering` is clear, it reads exports and does not answer them.
    """

    def __init__(self):
        self.spans = spans = []
        self.answering = answering = threading.Event()
        answering.set()

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                assert self.path == "/v1/traces"
                spans.extend(list(_decode(self.rfile.read(int(self.headers["Content-Length"])))))
                if answering.is_set():
                    self.send_response(200)
                    self.send_header("Content-Length", "0")
                    self.end_headers()
                answering.wait(LIMIT_S)

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer((HOST, 0), Handler)
        self.url = f"http://{HOST}:{self._server.server_port}/v1/traces"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.answering.set()
        self._server.shutdown()
        self._server.server_close()

    def flags(self, *more):
        """Return the flags that export every request's spans here at once.

        `more` overrides them.
        """
        settings = ["mode=opentelemetry", f"opentelemetry,url={self.url}", "level=TIMESTAMPS"]
        settings += ["rate=1", "opentelemetry,bsp_schedule_delay=5", *more]
        return [f"--trace-config={setting}" for setting in settings]

    def roots(self):
        return [span for span in self.spans if span.name == "InferRequest"]

    def trace(self, trace):
        """Wait for a trace's root span, and return all the trace's spans.

        The root is exported last, unless the request was cancelled.
        """
        wait_for(lambda: any(root.trace == trace for root in self.roots()), "the trace")
        return [span for span in self.spans if span.trace == trace]


def new_trace(flags="01"):
    """Return a new trace id, and the headers that make a request part of that trace."""
    trace = f"{next(_traces):032x}"
    return trace, {"traceparent": f"00-{trace}-{CLIENT_SPAN}-{flags}"}


def tree(spans, parent=CLIENT_SPAN):
    """Describe the spans' nesting, as in `InferRequest(m(compute queue))`.

    Children are in alphabetical order.
    """
    children = sorted((one.name, tree(spans, one.id)) for one in spans if one.parent == parent)
    return " ".join(f"{name}({below})" if below else name for name, below in children)


_TENSORS = """
input { name: "INPUT0" data_type: TYPE_STRING dims: 1 }
output { name: "OUTPUT0" data_type: TYPE_STRING dims: 1 }
"""
_CPU = "instance_group { kind: KIND_CPU }"
_CONFIGS = {
    "leaf": f"""backend: "identity" max_batch_size: 2 response_cache {{ enable: true }} {_CPU}
        parameters {{ key: "shoal.split_oversized" value {{ string_value: "true" }} }}""",
    "relay": f'backend: "python" max_batch_size: 2 {_CPU}',
    "words": f'backend: "python" model_transaction_policy {{ decoupled: true }} {_CPU}',
    "chain": """platform: "ensemble" max_batch_size: 2 ensemble_scheduling { step [
        { model_name: "leaf" model_version: -1
          input_map { key: "INPUT0" value: "INPUT0" } output_map { key: "OUTPUT0" value: "t" } },
        { model_name: "relay" model_version: -1
          input_map { key: "INPUT0" value: "t" } output_map { key: "OUTPUT0" value: "OUTPUT0" } }
        ] }""",
}
_RELAY = """
import uuid
import numpy as np
import triton_python_backend_utils as pb_utils

def text(name, value):
    return pb_utils.Tensor(name, np.array([[value]], dtype=object))

class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        action = pb_utils.get_input_tensor_by_name(request, "INPUT0").as_numpy()[0, 0].split()[0]
        if action == b"raise":
            raise ValueError("kaboom")
        trace = {b"named": request.trace(), b"detached": pb_utils.InferenceTrace()}.get(action)
        call = pb_utils.InferenceRequest(
            model_name="leaf", inputs=[text("INPUT0", uuid.uuid4().hex)],
            requested_output_names=["OUTPUT0"], **({"trace": trace} if trace else {}))
        assert not call.exec().has_error()
        return [pb_utils.InferenceResponse([text("OUTPUT0", str(request.trace().get_context()))])]
"""
_WORDS = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    kept = []

    def execute(self, requests):
        (request,) = requests
        sender = request.get_response_sender()
        for word in pb_utils.get_input_tensor_by_name(request, "INPUT0").as_numpy()[0].split():
            if word == b"hang":
                return self.kept.append(sender)
            output = pb_utils.Tensor("OUTPUT0", np.array([word], dtype=object))
            error = pb_utils.TritonError("kaboom") if word == b"fail" else None
            sender.send(pb_utils.InferenceResponse([output], error=error))
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


def write_models(folder, *names):
    """Write the named models, or all of them.

    `leaf` echoes, caches and splits. `relay` calls `leaf`, and returns its own trace context.
    `words` streams its input a word at a time. `chain` is an ensemble of `leaf` and `relay`.
    """
    for name in names or _CONFIGS:
        (folder / name / "1").mkdir(parents=True)
        (folder / name / "config.pbtxt").write_text(_CONFIGS[name] + _TENSORS)
        if code := {"relay": _RELAY, "words": _WORDS}.get(name):
            (folder / name / "1" / "model.py").write_text(code)
    return folder


def infer(server, model, *rows, headers=None, **fields):
    tensor = {"name": "INPUT0", "datatype": "BYTES", "shape": [len(rows), 1], "data": rows}
    return server.post(f"/v2/models/{model}/infer", {"inputs": [tensor], **fields}, headers)

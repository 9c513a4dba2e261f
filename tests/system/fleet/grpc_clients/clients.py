"""grpcurl and Node's @grpc/grpc-js, behind one interface.

Each call is a process. A test gives and gets protobuf messages, which pass to and from that process
as JSON, so what goes over the wire is encoded and decoded by the client's own libraries.
"""

import json
import os
import signal
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from grpc_health.v1 import health_pb2
from tritonclient.grpc import model_config_pb2, service_pb2

from tests.support.paths import ROOT
from tests.support.server import LIMIT_S

INSTALLED = Path(os.environ.get("GRPC_CLIENTS", ROOT / ".venv-grpc-clients"))
INFERENCE = "inference.GRPCInferenceService"
HEALTH = "grpc.health.v1.Health"
SCHEMAS = model_config_pb2, service_pb2, health_pb2

_STATUS_NAMES = {status.value[0]: status.name for status in grpc.StatusCode}
_GRPCURL_STATUS_OFFSET = 64  # grpcurl exits with this plus the status of a call that failed.


@dataclass
class Result:
    """How a call ended, with the responses that had not been read yet."""

    responses: list
    status: str
    details: str

    @property
    def response(self):
        """The only response of a call that succeeded."""
        assert (self.status, self.details) == ("OK", "")
        (response,) = self.responses
        return response


class Call:
    """A call in progress. A subclass reads one client's output."""

    def __init__(self, process, method):
        self._process = process
        found = descriptor_pool.Default().FindMethodByName(method.replace("/", "."))
        self._response_class = message_factory.GetMessageClass(found.output_type)

    def send(self, *requests):
        for request in requests:
            print(json.dumps(as_dict(request)), file=self._process.stdin, flush=True)

    def stop_sending(self):
        self._process.stdin.close()

    def cancel(self):
        self._process.send_signal(signal.SIGINT)

    def receive(self):
        """Wait for the next response. Return None if the call has ended."""
        fields = self._read_response()
        return None if fields is None else json_format.ParseDict(fields, self._response_class())

    def finish(self):
        """Stop sending, and wait for the end of the call."""
        self.stop_sending()
        responses = list(iter(self.receive, None))
        return Result(responses, *self._read_status())


class GrpcurlCall(Call):
    def _read_response(self):
        lines = []
        for line in self._process.stdout:
            lines.append(line)
            if line in ("}\n", "{}\n"):  # The lines inside a message are indented.
                return json.loads("".join(lines))
        return None

    def _read_status(self):
        errors = self._process.stderr.read()
        exit_status = self._process.wait(LIMIT_S)
        if exit_status == 0:
            return "OK", ""
        if exit_status < _GRPCURL_STATUS_OFFSET:  # It did not get as far as making the call.
            return "UNAVAILABLE" if "Failed to dial" in errors else "NOT_CALLED", errors
        status = json.loads(errors)
        return _STATUS_NAMES[status["code"]], status["message"]


class NodeCall(Call):
    def _read_response(self):
        line = self._process.stdout.readline()
        assert line, self._process.stderr.read()
        self._last_event = json.loads(line)
        return self._last_event.get("response")

    def _read_status(self):
        status = _STATUS_NAMES[self._last_event["code"]]
        return status, "" if status == "OK" else self._last_event["details"]


class Client:
    """What the two clients share.

    A method is `SERVICE/NAME`, or only the name of a method of the inference service. The options
    of a call are `metadata`, `timeout_s`, and for TLS the files `root` and `identity`.
    """

    @contextmanager
    def start(self, address, method, metadata=None, timeout_s=LIMIT_S, **options):
        method = method if "/" in method else f"{INFERENCE}/{method}"
        with self._run_call(address, method, metadata or {}, timeout_s, **options) as process:
            yield self.call_class(process, method)

    def call(self, address, method, *requests, **options):
        """Send all the requests, and return the `Result`."""
        with self.start(address, method, **options) as call:
            call.send(*requests)
            return call.finish()


class Grpcurl(Client):
    """It is given no schema, so every call begins by asking the server's reflection service."""

    call_class = GrpcurlCall
    _PROGRAM = INSTALLED / "grpcurl/bin/grpcurl"

    def run(self, address, *arguments, flags=()):
        """Run a command such as `list`, and return the completed process."""
        argv = [self._PROGRAM, "-plaintext", *flags, address, *arguments]
        return subprocess.run(argv, capture_output=True, text=True, timeout=LIMIT_S)

    def _run_call(self, address, method, metadata, timeout_s, root=None, identity=None):
        argv = [self._PROGRAM, "-format-error", "-d=@", f"-max-time={timeout_s}"]
        argv += [f"-max-msg-sz={1 << 30}", f"-cacert={root}" if root else "-plaintext"]
        if identity:
            argv += [f"-cert={identity}", f"-key={identity}"]
        argv += [f"-rpc-header={key}: {value}" for key, value in metadata.items()]
        return _running([*argv, address, method])


class Node(Client):
    """Its calls also take the option `compression`, which is "gzip" or "deflate"."""

    call_class = NodeCall

    def __init__(self, folder):
        self._descriptors = folder / "descriptors"
        files = descriptor_pb2.FileDescriptorSet()
        for schema in SCHEMAS:
            schema.DESCRIPTOR.CopyToProto(files.file.add())
        self._descriptors.write_bytes(files.SerializeToString())

    def run(self, program, address, **options):
        """Return a context manager that runs one of the programs in node/."""
        options |= {"address": address, "descriptors": self._descriptors}
        argv = ["node", Path(__file__).parent / "node" / program, json.dumps(options, default=str)]
        return _running(argv, {"NODE_PATH": str(INSTALLED / "node_modules")})

    def _run_call(self, address, method, metadata, timeout_s, **options):
        options |= {"method": method, "metadata": metadata, "timeout_s": timeout_s}
        return self.run("call.js", address, **options)


def as_dict(message):
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


@contextmanager
def _running(argv, env=None):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(argv, **pipes, encoding="utf-8", env=os.environ | (env or {})) as process:
        try:
            yield process
        finally:
            process.kill()

"""Valid streams of HTTP/2 frames that make gRPC calls, and the words to damage them with."""

import gzip

from tritonclient.grpc import service_pb2 as pb

from tests.support.clients import http2
from tests.support.clients.http2 import DATA, END_STREAM, HEADERS, call_head, frame, message

_SERVICE = "/inference.GRPCInferenceService"
INFER, STREAM, LIVE = (
    f"{_SERVICE}/{name}" for name in ("ModelInfer", "ModelStreamInfer", "ServerLive")
)
WATCH = "/grpc.health.v1.Health/Watch"
REFLECT = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"


def echo_request(data):
    tensor = {"name": "UINT8", "datatype": "UINT8", "shape": [len(data)]}
    fields = {"inputs": [tensor], "outputs": [{"name": "out_UINT8"}], "raw_input_contents": [data]}
    return pb.ModelInferRequest(model_name="echo", **fields).SerializeToString()


_HELLO = http2.PREFACE + http2.ACKNOWLEDGEMENT
_ECHO = message(echo_request(b"abc"))
_ZIPPED = message(gzip.compress(echo_request(b"abc"), mtime=0), 1)
_RESET = frame(http2.RST_STREAM, 0, 1, bytes(4))
_NO_WINDOW = frame(http2.SETTINGS, payload=b"\0\4" + bytes(4))
_MORE_WINDOW = frame(http2.WINDOW_UPDATE, 0, 1, (20).to_bytes(4))
_PING, _GOAWAY = frame(http2.PING, payload=bytes(8)), frame(http2.GOAWAY, payload=bytes(8))
_TRAILERS = frame(HEADERS, END_STREAM | http2.END_HEADERS, 1, b"\0\1a\1b")
_PADDED = frame(DATA, 8, 1, b"\2" + _ECHO + bytes(2))

SEEDS = [
    _HELLO + b"".join(frames)
    for frames in (
        [call_head(1, INFER), frame(DATA, END_STREAM, 1, _ECHO), http2.empty_call(3, LIVE)],
        [call_head(1, STREAM), frame(DATA, 0, 1, _ECHO[:9]), frame(DATA, 0, 1, _ECHO[9:] + _ECHO)],
        [call_head(1, STREAM), _PADDED, _PING, _TRAILERS, _GOAWAY],
        [call_head(1, INFER, {"grpc-encoding": "gzip"}), frame(DATA, END_STREAM, 1, _ZIPPED)],
        [call_head(1, INFER, {"grpc-timeout": "1n", "a-bin": "AA"}), frame(DATA, 0, 1, _ECHO)],
        [_NO_WINDOW, call_head(1, INFER), frame(DATA, 0, 1, _ECHO), _MORE_WINDOW, _RESET],
        [http2.empty_call(1, WATCH), call_head(3, REFLECT), frame(DATA, 0, 3, message(b"\x3a\0"))],
    )
]
WORDS = [_RESET, _NO_WINDOW, _MORE_WINDOW, _PING, _GOAWAY, _TRAILERS, _PADDED, b"\xff" * 4]
WORDS += [frame(DATA, END_STREAM, 1), frame(DATA, 0, 1, http2.prefix(100_000)), call_head(5, "/")]

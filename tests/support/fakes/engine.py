"""Stands in for `vllm`, `trtllm-serve` or `transformers`, whichever name it is run under.

The text that it generates is " 0", " 1" and so on, a token each. Like `transformers serve`, it
ignores stop strings. Certain prompts make it misbehave (see `do_POST` and `generate`), and so do
the models "broken" and "slow". It records each request in the file `journal` in FAKE_ENGINE_DIR.
"""

import json
import multiprocessing
import os
import select
import socketserver
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path

FOLDER = Path(os.environ["FAKE_ENGINE_DIR"])
FLAGS = dict(one.split("=", 1) for one in sys.argv if one.startswith("--") and "=" in one)
KEY = os.environ.get("VLLM_API_KEY")
sick = False


def note(event, **fields):
    with (FOLDER / "journal").open("a") as journal:
        journal.write(json.dumps({"event": event, "pid": os.getpid(), **fields}) + "\n")


def whole_tool_call(body):
    """A call takes two tokens. vLLM gives one that was cut short as text, unless it streams."""
    call = {"id": "c", "function": {"name": "f", "arguments": '{"a": 1}'}}
    tokens, message, reason = 2, {"content": None, "tool_calls": [call]}, "tool_calls"
    if body.get("max_tokens") == 1:
        tokens, message, reason = 1, {"content": '<call>{"name": "f"', "tool_calls": []}, "length"
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": reason}
    return {"choices": [choice], "usage": {"prompt_tokens": 1, "completion_tokens": tokens}}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *arguments):
        print(f'INFO: peer - "{self.requestline}" 200 OK')

    def do_GET(self):
        self.reply(503 if sick else 200, {})

    def do_POST(self):
        global sick
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = body["messages"][-1]["content"] if "messages" in body else body["prompt"]
        note("request", prompt=prompt, body=body)
        if KEY and self.headers["Authorization"] != f"Bearer {KEY}":
            return self.reply(401, {"error": "Unauthorized"})
        if prompt == "too long":
            return self.reply(400, {"error": {"message": "the prompt is too long", "code": 400}})
        if not body["stream"]:
            return self.reply(200, whole_tool_call(body))
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        try:
            if prompt in ("fail", "sicken"):
                sick = prompt == "sicken"
                self.event({"error": "out of memory"})
            else:
                self.generate(prompt, body)
            self.wfile.write(b"0\r\n\r\n")
        except OSError:
            note("cancelled", prompt=prompt)
        self.close_connection = True
        return None

    def generate(self, prompt, body):
        count, options = body.get("max_tokens", 16), body["stream_options"]
        words = len(str(prompt).split())

        def chunk(choices, tokens, counted=False):
            usage = {"prompt_tokens": words, "completion_tokens": tokens}
            counted |= options.get("continuous_usage_stats", False)
            self.event({"model": "own", "choices": choices, "usage": usage if counted else None})

        def choice(index, text, **fields):
            said = {"delta": {"content": text}} if "messages" in body else {"text": text}
            return [{"index": index, **said, **fields}]

        if "tools" in body:
            for call in ({"id": "c", "function": {"name": "f", "arguments": '{"a"'}},
                         {"function": {"arguments": ": 1}"}}):  # fmt: skip
                chunk([{"index": 0, "delta": {"tool_calls": [{"index": 0, **call}]}}], 1)
            return chunk([{"index": 0, "delta": {}, "finish_reason": "tool_calls"}], 2)
        for token in range(count):
            if str(prompt).startswith("queue") or (token and str(prompt).startswith("hold")):
                self.wait_for_release(prompt)
            if token and prompt == "cut":
                return None
            if prompt == "held back" and token < count - 1:  # As for a possible stop string.
                continue
            text = "x" * 65536 if prompt == "flood" else f" {token}"
            logprobs = {"logprobs": {"token_logprobs": [-0.5]}} if "logprobs" in body else {}
            for index in range(body.get("n", 1)):
                chunk(choice(index, text, **logprobs), token + 1)
        for index in range(body.get("n", 1)):
            chunk(choice(index, "", finish_reason="length"), count)
        return chunk([], count * body.get("n", 1), counted=True)

    def wait_for_release(self, prompt):
        while not (FOLDER / prompt).exists():
            if select.select([self.connection], [], [], 0.02)[0]:
                raise ConnectionResetError

    def event(self, document):
        data = f"data: {json.dumps(document)}\n\n".encode()
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def reply(self, status, document):
        data = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


def main():
    model = sys.argv[2]
    if model == "broken":
        sys.exit("loading weights\nValueError: unknown architecture")
    if model == "slow":
        print("downloading 1%")
        time.sleep(600)
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    child = subprocess.Popen(["sleep", "600"], start_new_session=True, **quiet)
    if Path(sys.argv[0]).name == "transformers":
        main.lock = lock = multiprocessing.get_context("spawn").Lock()
        note("locked", path=f"/dev/shm/sem.{lock._semlock.name[1:]}")
    note("started", argv=sys.argv, variables=dict(os.environ), child=child.pid)
    socketserver.TCPServer.request_queue_size = 512
    if "--uds" in FLAGS:
        server = socketserver.ThreadingUnixStreamServer(FLAGS["--uds"], Handler)
    else:
        server = socketserver.ThreadingTCPServer((FLAGS["--host"], int(FLAGS["--port"])), Handler)
    server.serve_forever()


if __name__ == "__main__":
    main()

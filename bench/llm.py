"""Tokens a second from concurrent streams, through Shoal and from the engine's own server."""

import argparse
import http.client
import json
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from bench.server import HOST, SHOAL, BenchmarkError, Server, exit_status, free_ports, start_server
from bench.yardstick import positive

REPOSITORY = Path(__file__).parents[1] / "examples/llm/models"
MODEL = "smollm"
LOAD_LIMIT_S = 400
REPLY_LIMIT_S = 300


@dataclass
class Stream:
    text: str = ""
    tokens: int = 0
    first_token_s: float = 0.0


@dataclass
class Contender:
    name: str
    server: Server
    model: str
    tokens_per_s: list[float] = field(default_factory=list)
    first_token_s: list[float] = field(default_factory=list)


def read_stream(contender: Contender, start: int, tokens: int) -> Stream:
    """The model is set counting, which it does not stop of its own accord."""
    prompt = "".join(f"{number}, " for number in range(start, start + 6)).strip()
    body = {"model": contender.model, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    stream, began_s = Stream(), time.perf_counter()
    connection = http.client.HTTPConnection(HOST, contender.server.port, timeout=REPLY_LIMIT_S)
    with closing(connection):
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        reply = connection.getresponse()
        if reply.status != 200:
            raise BenchmarkError(f"{contender.name} answered {reply.status}: {reply.read()!r}")
        for line in reply:
            chunk = json.loads(line[5:]) if line.startswith(b"data: {") else {}
            stream.text += "".join(choice["text"] for choice in chunk.get("choices", ()))
            stream.tokens = (chunk.get("usage") or {}).get("completion_tokens", stream.tokens)
            if stream.text and not stream.first_token_s:
                stream.first_token_s = time.perf_counter() - began_s
    if stream.tokens != tokens:
        raise BenchmarkError(f"{contender.name} gave {stream.tokens} tokens of {tokens}")
    return stream


def read_streams(contender: Contender, count: int, tokens: int) -> list[Stream]:
    with ThreadPoolExecutor(count) as threads:
        starts = range(1, count + 1)
        return list(threads.map(lambda start: read_stream(contender, start, tokens), starts))


def start_contenders(options: argparse.Namespace, folder: Path) -> Iterator[Contender]:
    """Shoal gives its engine a generation_config.json of its own, so both kinds are measured."""
    repository = Path(shutil.copytree(REPOSITORY, folder / "models"))
    model_json = repository / MODEL / "1/model.json"
    settings = json.loads(model_json.read_text())
    if options.no_sampling:
        model_json.write_text(json.dumps(settings | {"sampling": False}))
    ports = free_ports(options.first_port)
    shoal = start_server(options.server, repository, MODEL, ports, {})
    yield Contender("Shoal", shoal, MODEL)
    shoal.wait_until_ready("/v2/health/ready", LOAD_LIMIT_S)
    (engine,) = (one for one in shoal.tree() if "--continuous-batching" in one.cmdline())
    argv = [word for word in engine.cmdline() if not word.startswith("--port=")]
    linked = argv[argv.index("serve") + 1]
    published = settings["model"]
    variables = engine.environ()
    del variables["SHOAL_PRIVATE_PORT"]  # These two listen on their ports.
    for name, model in [("engine, same command", linked), ("engine, published files", published)]:
        port = next(ports)
        own = [model if word == linked else word for word in argv] + [f"--port={port}"]
        yield Contender(name, Server(own, port, folder / f"{port}.log", variables), model)


def run(options: argparse.Namespace) -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shoal-bench-")))
        contenders = []
        for one in start_contenders(options, folder):
            stack.callback(one.server.close)
            contenders.append(one)
        for one in contenders[1:]:
            one.server.wait_until_ready("/health", LOAD_LIMIT_S)
        texts = [[s.text for s in read_streams(one, options.streams, 8)] for one in contenders]
        if any(other != texts[0] for other in texts):
            raise BenchmarkError(f"they do not write the same: {texts}")
        turns = list(contenders)
        for _ in range(options.rounds):
            for one in turns:
                began_s = time.perf_counter()
                streams = read_streams(one, options.streams, options.tokens)
                took_s = time.perf_counter() - began_s
                one.tokens_per_s.append(sum(stream.tokens for stream in streams) / took_s)
                one.first_token_s += [stream.first_token_s for stream in streams]
            turns.reverse()  # A steady drift favours none.
    report(contenders, options)


def report(contenders: list[Contender], options: argparse.Namespace) -> None:
    print(
        f"{options.streams} greedy streams of {options.tokens} tokens: medians of {options.rounds}"
    )
    print(f"{'':24} {'tokens/s':>9} {'range':>14} {'first token':>12} {'Shoal / it':>11}")
    shoals_rate = statistics.median(contenders[0].tokens_per_s)
    for one in contenders:
        rate = statistics.median(one.tokens_per_s)
        spread = f"{min(one.tokens_per_s):.1f} to {max(one.tokens_per_s):.1f}"
        first = f"{statistics.median(one.first_token_s) * 1000:.0f} ms"
        print(f"{one.name:24} {rate:9.1f} {spread:>14} {first:>12} {shoals_rate / rate:11.3f}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.llm", description=__doc__)
    add = parser.add_argument
    add("--server", default=SHOAL, metavar="COMMAND")
    add("--streams", type=positive, default=8, help="default: 8")
    add("--tokens", type=positive, default=48, help="in each stream (default: 48)")
    add("--rounds", type=positive, default=4, help="rounds for each (default: 4)")
    add("--no-sampling", action="store_true", help="only greedy, as with the published files")
    add("--first-port", type=positive, default=19300, help="default: 19300")
    return exit_status(lambda: run(parser.parse_args()))


if __name__ == "__main__":
    sys.exit(main())

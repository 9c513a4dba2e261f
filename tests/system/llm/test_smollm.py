"""The llm example and the official client, against `transformers serve` by itself."""

import json
import sys
import time
from contextlib import closing
from itertools import islice
from pathlib import Path

import openai
import pytest

from bench.server import Server as Program
from bench.server import free_ports
from tests.support.clients.raw_http import Client, post
from tests.support.examples import run, run_curl_in_readme
from tests.support.server import HOST, alive, wait_for

pytestmark = [
    pytest.mark.llm,
    pytest.mark.timeout(900),
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),  # Of `completions.create`.
]

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
COMPLETION = {"prompt": "The capital of France is", "max_tokens": 8, "temperature": 0}
CHAT = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 20, "temperature": 0}
# The model continues this list for minutes.
ENDLESS = {"prompt": "1, 2, 3, 4, 5,", "max_tokens": 6000, "temperature": 0, "stream": True}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """What the engine's own server answers, with the published files and without Shoal."""
    port = next(free_ports(19400))
    argv = [Path(sys.executable).with_name("transformers"), "serve", CHECKPOINT]
    argv += ["--continuous-batching", "--cb-num-blocks=8", "--device=cpu", "--dtype=float32"]
    argv += [f"--host={HOST}", f"--port={port}"]
    env = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with closing(Program(argv, port, tmp_path_factory.mktemp("own") / "log", env)) as engine:
        engine.wait_until_ready("/health", 400)
        with openai.OpenAI(base_url=f"http://{HOST}:{port}/v1", api_key="unused") as client:
            return {
                "completion": client.completions.create(model=CHECKPOINT, **COMPLETION),
                "chat": client.chat.completions.create(model=CHECKPOINT, **CHAT),
            }


def counts(reply):
    return reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens


def engine_of(server, model):
    for worker in server.workers():
        if any(model in argument for argument in worker.cmdline()):
            (engine,) = (one for one in worker.children() if "serve" in one.cmdline())
            return engine
    raise AssertionError(f"{model} has no worker")


def is_busy(engine):
    """Return whether the engine, or the child that runs its model, computes in the next 0.5 s."""

    def cpu_s():
        return sum(sum(one.cpu_times()[:2]) for one in (engine, *engine.children(recursive=True)))

    before_s = cpu_s()
    time.sleep(0.5)
    return cpu_s() - before_s > 0.05


def test_the_engine_listens_on_no_port(server):
    engine = engine_of(server, "smollm")
    for process in (engine, *engine.children(recursive=True)):
        assert "LISTEN" not in [one.status for one in process.net_connections("inet")]


def test_the_client_lists_the_model(client):
    assert "smollm" in [model.id for model in client.models.list()]


def test_a_greedy_completion_is_the_engines_own_whole_or_streamed(client, own):
    expected = own["completion"].choices[0].text
    assert "Paris" in expected

    reply = client.completions.create(model="smollm", **COMPLETION)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (expected, "length")
    assert (reply.model, counts(reply)) == ("smollm", counts(own["completion"]))

    chunks = list(client.completions.create(model="smollm", **COMPLETION, stream=True))
    assert len(chunks) > 4 and "".join(one.choices[0].text for one in chunks) == expected
    assert chunks[-1].choices[0].finish_reason == "length"


def test_a_greedy_chat_is_the_engines_own_whole_or_streamed(client, own):
    expected = own["chat"].choices[0].message.content
    assert "Paris" in expected

    reply = client.chat.completions.create(model="smollm", **CHAT)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (expected, "stop")
    assert counts(reply) == counts(own["chat"])

    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(model="smollm", **CHAT, **options)
    assert "".join(one.choices[0].delta.content or "" for one in chunks) == expected
    assert (last.choices, counts(last)) == ([], counts(reply))


def test_the_readmes_commands_give_the_same(server, own):
    printed = run(sys.executable, "examples/llm/client.py", QUESTION, "--url", server.url)
    assert printed == own["chat"].choices[0].message.content + "\n"
    generated = json.loads(run_curl_in_readme("llm", server))["text_output"]
    assert generated == COMPLETION["prompt"] + own["completion"].choices[0].text


def test_a_stop_string_ends_the_text_before_it(client):
    reply = client.completions.create(model="smollm", **ENDLESS | {"stream": False}, stop=", 8")
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" 6, 7", "stop")
    assert reply.usage.prompt_tokens > 0


def test_a_temperature_makes_it_sample(client):
    hot = COMPLETION | {"temperature": 2, "max_tokens": 6}
    texts = {client.completions.create(model="smollm", **hot).choices[0].text for _ in range(2)}
    assert len(texts) == 2


def test_tokens_and_the_time_to_the_first_are_in_the_metrics(server, client):
    def figures():
        names = "input_tokens_total", "output_tokens_total", "time_to_first_token_seconds_count"
        metrics = server.metrics()
        return [metrics[f'shoal_llm_{name}{{model="generator",version="1"}}'] for name in names]

    wait_for(lambda: not is_busy(engine_of(server, "generator")), "earlier requests to be counted")
    before = figures()
    usage = client.completions.create(model="generator", **COMPLETION).usage
    added = [usage.prompt_tokens, usage.completion_tokens, 1]
    wait_for(lambda: figures() == [sum(pair) for pair in zip(before, added, strict=True)])


def test_a_short_request_overtakes_a_long_one(client):
    with client.completions.create(model="smollm", **ENDLESS) as long:
        next(long)
        short = client.completions.create(model="smollm", **COMPLETION, timeout=60)
        assert "Paris" in short.choices[0].text
        # More than the long one can have made meanwhile, so it has outlasted the short one.
        later = [one.choices[0].finish_reason for one in islice(long, 24)]
        assert later == [None] * 24


@pytest.mark.parametrize("stream", [True, False])
def test_hanging_up_stops_generation_in_the_engine(server, stream):
    engine = engine_of(server, "smollm")
    wait_for(lambda: not is_busy(engine), "an idle engine", limit_s=20)
    body = json.dumps({"model": "smollm", **ENDLESS, "stream": stream}).encode()
    with Client(server, post("/v1/completions", body)):
        wait_for(lambda: is_busy(engine) and is_busy(engine), "generation")
    wait_for(lambda: not is_busy(engine), "generation to stop", limit_s=10)
    assert alive(engine)


def test_killing_an_engine_fails_only_its_open_streams_and_it_comes_back(server, client, own):
    engine = engine_of(server, "smollm")
    children = engine.children(recursive=True)
    with (
        client.completions.create(model="smollm", **ENDLESS) as doomed,
        client.completions.create(model="generator", **ENDLESS) as spared,
    ):
        next(doomed), next(spared)
        engine.kill()
        with pytest.raises(openai.APIError) as caught:
            list(doomed)
        assert caught.value.type == "server_error"
        assert [one.choices[0].finish_reason for one in islice(spared, 24)] == [None] * 24
    assert client.embeddings.create(model="embed", input="herring").data

    wait_for(lambda: server.ready("smollm"), "a new engine", limit_s=200)
    reply = client.completions.create(model="smollm", **COMPLETION)
    assert reply.choices[0].text == own["completion"].choices[0].text
    assert engine_of(server, "smollm") != engine
    assert not any(map(alive, children))

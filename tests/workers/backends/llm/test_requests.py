"""Every way of asking an engine model, against one server whose engines are fakes."""

import json
import queue
import stat
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pytest
import tritonclient.grpc as grpcclient

from tests.support.llm_engines import FakeEngines, events, generate, open_request, texts
from tests.support.server import LIMIT_S, Server, tensor

PIPELINE = """
platform: "ensemble"
input { name: "question" data_type: TYPE_STRING dims: [1] }
input { name: "stream" data_type: TYPE_BOOL dims: [1] }
output { name: "answer" data_type: TYPE_STRING dims: [-1] }
ensemble_scheduling { step {
  model_name: "vllm" model_version: -1
  input_map { key: "text_input" value: "question" }
  input_map { key: "stream" value: "stream" }
  output_map { key: "text_output" value: "answer" }
}}
"""
CALLER_CONFIG = """
backend: "python"
input { name: "text_input" data_type: TYPE_STRING dims: [1] }
output { name: "text_output" data_type: TYPE_STRING dims: [-1] }
"""
CALLER = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        call = pb_utils.InferenceRequest(
            model_name="vllm", requested_output_names=["text_output"], inputs=requests[0].inputs()
        )
        first = next(iter(call.exec(decoupled=True)))
        return [pb_utils.InferenceResponse(first.output_tensors())]
"""
TEXT_TEMPLATE = """
max_batch_size: 8
model_transaction_policy { decoupled: false }
input { name: "text_input" data_type: TYPE_STRING dims: [1] }
input { name: "max_tokens" data_type: TYPE_INT32 dims: [1] }
input { name: "stop_words" data_type: TYPE_STRING dims: [-1] optional: true }
instance_group { kind: KIND_CPU }
"""
SIXTEEN = "".join(f" {number}" for number in range(16))


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    return FakeEngines(tmp_path_factory.mktemp("engines"))


@pytest.fixture(scope="module")
def server(engines):
    engines.add("vllm", config="instance_group [{ count: 1 kind: KIND_MODEL }]")
    engines.add("hf", "transformers")
    engines.add("trt", "tensorrtllm", TEXT_TEMPLATE)
    engines.write("pipeline", PIPELINE, {})
    engines.write("caller", CALLER_CONFIG, {"model.py": CALLER})
    # Nothing listens there, so any use of a proxy would fail the tests.
    proxies = {"http_proxy": "http://127.0.0.1:9", "no_proxy": "", "grpc_proxy": ""}
    with Server(engines.repository, env=engines.env | proxies, grpc=True) as server:
        yield server


def openai(server, model, **body):
    request = {"openai_request": json.dumps({"model": "other", **body})}
    reply = server.post(f"/v2/models/{model}/generate_stream", request)
    assert reply.status == 200, reply.body
    sent = [json.loads(line[5:]) for line in reply.body.splitlines() if line]
    assert all("text_output" not in event for event in sent)
    return [json.loads(event["openai_response"]) for event in sent]


@pytest.mark.parametrize("model", ["vllm", "hf"])
def test_generate_repeats_the_prompt_unless_told_not_to(server, model):
    reply = generate(server, model, "Count:", parameters={"stream": False, "temperature": 0})
    assert reply.json == {
        "model_name": model,
        "model_version": "1",
        "text_output": f"Count:{SIXTEEN}",
    }
    reply = generate(server, model, "Count:", max_tokens=2, exclude_input_in_output=True)
    assert reply.json["text_output"] == " 0 1"


@pytest.mark.parametrize("model", ["vllm", "hf"])
def test_a_stream_has_the_new_text_and_the_counts_that_were_asked_for(server, model):
    extras = ["finish_reason", "num_input_tokens", "num_output_tokens"]
    with open_request(
        server, model, "a b", max_tokens=3, **{f"return_{x}": True for x in extras}
    ) as ask:
        sent = list(events(ask))
    assert texts(sent) == [" 0", " 1", " 2", ""]
    assert [event["finish_reason"] for event in sent] == ["None", "None", "None", "length"]
    assert [event["num_output_tokens"] for event in sent] == [1, 1, 1, 0]
    assert sent[-1]["num_input_tokens"] == 2


def test_sampling_parameters_may_be_in_quotes_and_ask_for_several_choices(server, engines):
    sampling = json.dumps({"temperature": "0.1", "max_tokens": "2", "n": 2})
    extras = {"return_cumulative_logprob": True, "return_num_output_tokens": True}
    reply = generate(server, "vllm", "Two", sampling_parameters=sampling, **extras).json
    assert reply["text_output"] == ["Two 0 1", "Two 0 1"]
    assert reply["cumulative_logprob"] == [-1, -1]
    assert reply["num_output_tokens"] == [2, 2]
    assert engines.wait_for("request", prompt="Two")["body"]["temperature"] == 0.1


@pytest.mark.parametrize(
    ("model", "fields", "expected"),
    [
        ("vllm", {"model": "/etc"}, "does not honour 'model'"),
        ("vllm", {"lora_name": "/etc"}, "there is no LoRA called '/etc'"),
        ("vllm", {"prompt": "other"}, "not a sampling parameter"),
        ("vllm", {"temprature": 1}, "did you mean 'temperature'?"),
        ("vllm", {"temperature": "nan"}, "temperature must be a number from 0"),
        ("vllm", {"sampling_parameters": "[1]"}, "must be a JSON object"),
        ("vllm", {"stream": True, "exclude_input_in_output": False}, "never repeats the prompt"),
        ("vllm", {"text_input": "too long"}, "refused the request: the prompt is too long"),
        ("vllm", {"image": "abcd"}, "as a data: URL"),
        ("hf", {"generation_config": "{}"}, "does not honour 'generation_config'"),
        ("hf", {"frequency_penalty": 1}, "does not honour 'frequency_penalty'"),
        ("hf", {"max_tokens": 0}, "max_tokens must be a whole number from 1"),
        ("hf", {"text_input": ""}, "not empty"),
        ("trt", {"max_tokens": 1, "stream": True}, "cannot stream"),
    ],
)
def test_what_would_not_be_honoured_is_refused(server, model, fields, expected):
    reply = generate(server, model, "x", **fields)
    assert reply.status == 400
    assert expected in reply.error


@pytest.mark.parametrize(
    ("prompt", "expected"), [("fail", "out of memory"), ("cut", "ended before it was finished")]
)
def test_a_failure_in_the_engine_fails_only_its_request(server, engines, prompt, expected):
    reply = generate(server, "vllm", prompt)
    assert reply.status == 500
    assert expected in reply.error
    assert generate(server, "vllm", "x").status == 200
    assert len(engines.noted("started")) == 3


def test_a_text_model_of_tritons_tensorrt_llm_backend_answers_infer(server, engines):
    inputs = [
        tensor("text_input", "BYTES", [1, 1], ["T"]),
        tensor("max_tokens", "INT32", [1, 1], [2]),
    ]
    reply = server.infer("trt", *inputs, tensor("stop_words", "BYTES", [1, 2], ["", "."]))
    assert reply.outputs == {"text_output": ["T 0 1"]}
    assert engines.wait_for("request", prompt="T")["body"]["stop"] == ["."]


def test_the_worker_stops_at_a_string_for_an_engine_that_does_not(server, engines):
    (reply,) = openai(server, "hf", prompt="one two", stop=["2 3", "9"], max_tokens=10**6)
    assert reply["choices"] == [
        {"index": 0, "text": " 0 1 ", "finish_reason": "stop", "logprobs": None}
    ]
    assert reply["usage"] == {"prompt_tokens": 2, "completion_tokens": 4, "total_tokens": 6}
    engines.wait_for("cancelled", prompt="one two")


@pytest.mark.parametrize("model", ["vllm", "hf"])
def test_a_chat_is_whole_or_in_chunks(server, model):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_completion_tokens": 2, "n": 1}
    (whole,) = openai(server, model, **body)
    assert (whole["object"], whole["model"]) == ("chat.completion", model)
    assert whole["choices"][0]["message"] == {"role": "assistant", "content": " 0 1"}
    *chunks, last = openai(
        server, model, **body, stream=True, stream_options={"include_usage": True}
    )
    assert [one["choices"][0]["finish_reason"] for one in chunks] == [None, None, "length"]
    assert not any("usage" in one for one in chunks)
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert len(openai(server, model, **body, stream=True)) == len(chunks)


def test_a_plain_chat_template_takes_a_developer_as_the_system_and_tools_not_to_be_used(
    server, engines
):
    messages = [{"role": "developer", "content": "Be brief"}]
    openai(server, "hf", messages=messages, tools=[{"type": "function"}], tool_choice="none")
    body = engines.wait_for("request", prompt="Be brief")["body"]
    assert (body["messages"][0]["role"], "tools" in body) == ("system", False)


def test_a_list_of_prompts_is_refused_as_such_by_an_engine_that_takes_one(server):
    reply = server.post("/v1/completions", {"model": "hf", "prompt": ["a", "b"]})
    assert (reply.status, "one prompt at a time" in reply.error["message"]) == (400, True)


def test_a_whole_reply_has_the_engines_tool_call(server):
    messages = [{"role": "user", "content": "Hi"}]
    (reply,) = openai(server, "vllm", messages=messages, tools=[{"type": "function"}])
    call = {"id": "c", "function": {"name": "f", "arguments": '{"a": 1}'}}
    message = {"role": "assistant", "content": None, "tool_calls": [call]}
    assert reply["choices"][0]["message"] == message


def test_a_tool_call_that_is_cut_short_is_text_and_no_call(server):
    messages = [{"role": "user", "content": "Hi"}]
    (reply,) = openai(server, "vllm", messages=messages, tools=[{"type": "function"}], max_tokens=1)
    (choice,) = reply["choices"]
    assert choice["message"] == {"role": "assistant", "content": '<call>{"name": "f"'}
    assert (choice["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", 1)


@pytest.mark.parametrize("route", ["generate", "generate_stream"])
def test_each_choice_counts_the_tokens_whose_text_was_held_back(server, route):
    fields = {"n": 2, "max_tokens": 6, "return_num_output_tokens": True}
    with open_request(server, "vllm", "held back", route, **fields) as ask:
        sent = [json.load(ask.getresponse())] if route == "generate" else list(events(ask))
    assert np.sum([event["num_output_tokens"] for event in sent], axis=0).tolist() == [6, 6]


def test_no_engine_listens_on_a_port_or_where_another_user_can_connect(server, engines):
    for started in engines.noted("started"):
        engine = psutil.Process(started["pid"])
        assert not engine.net_connections("inet")
        (path,) = {one.laddr for one in engine.net_connections("unix") if one.laddr}
        assert stat.S_IMODE(Path(path).parent.stat().st_mode) == 0o700
        assert started["variables"]["VLLM_HOST_IP"] == "127.0.0.1"
    assert len(engines.noted("started")) == 3


def test_a_message_cannot_name_a_file(server):
    content = [{"type": "image_url", "image_url": {"url": "file:///picture.png"}}]
    body = json.dumps({"messages": [{"role": "user", "content": content}]})
    reply = server.post("/v2/models/vllm/generate", {"openai_request": body})
    assert (reply.status, "fetches nothing" in reply.error) == (400, True)


@pytest.mark.parametrize(
    ("message", "fields", "expected"),
    [
        ({}, {"tools": [{"type": "function"}]}, "no place for tools"),
        ({"tool_calls": [1]}, {}, "tool_calls are not valid"),
    ],
)
def test_tools_that_the_engine_would_drop_are_refused(server, message, fields, expected):
    body = json.dumps({"messages": [{"role": "user", "content": "Hi", **message}], **fields})
    reply = server.post("/v2/models/hf/generate", {"openai_request": body})
    assert (reply.status, expected in reply.error) == (400, True)


def test_a_grpc_stream(server):
    inputs = [grpcclient.InferInput("text_input", [1], "BYTES")]
    inputs.append(grpcclient.InferInput("stream", [1], "BOOL"))
    inputs[0].set_data_from_numpy(np.array([b"x"], object))
    inputs[1].set_data_from_numpy(np.array([True]))
    results = queue.Queue()
    options = [("grpc.enable_http_proxy", 0)]
    with grpcclient.InferenceServerClient(server.grpc_url, channel_args=options) as client:
        client.start_stream(lambda result, error: results.put(error or result))
        client.async_stream_infer("vllm", inputs, parameters={"max_tokens": 2})
        got = [results.get(timeout=LIMIT_S) for _ in range(3)]
    assert [one.as_numpy("text_output").tolist() for one in got] == [[b" 0"], [b" 1"], [b""]]


def test_a_step_of_an_ensemble(server):
    whole = server.post("/v2/models/pipeline/generate", {"question": "Q", "stream": False})
    assert whole.json["answer"] == f"Q{SIXTEEN}"
    streamed = server.post("/v2/models/pipeline/generate_stream", {"question": "Q", "stream": True})
    pieces = [json.loads(line[5:])["answer"] for line in streamed.body.splitlines() if line]
    assert (len(pieces), "".join(pieces)) == (17, SIXTEEN)


def test_a_call_from_a_python_model(server):
    reply = generate(server, "caller", "Q")
    assert reply.json.get("text_output") == f"Q{SIXTEEN}", reply.body


def test_many_streams_are_open_at_once_and_a_short_one_overtakes(server, engines):
    with ExitStack() as stack:
        asks = [
            stack.enter_context(open_request(server, "vllm", "hold", max_tokens=2))
            for _ in range(40)
        ]
        streams = [events(ask) for ask in asks]
        assert texts(map(next, streams)) == [" 0"] * 40
        assert generate(server, "vllm", "short").status == 200
        engines.release("hold")
        assert [texts(stream) for stream in streams] == [[" 1", ""]] * 40


@pytest.mark.parametrize("route", ["generate", "generate_stream"])
@pytest.mark.parametrize("stage", ["queue", "hold"])
def test_hanging_up_stops_the_generation(server, engines, route, stage):
    prompt = f"{stage} {route}"
    with open_request(server, "vllm", prompt, route):
        engines.wait_for("request", prompt=prompt)
    engines.wait_for("cancelled", prompt=prompt)


def test_a_reader_that_stands_still_holds_up_only_itself(server, engines):
    with open_request(server, "vllm", "flood", max_tokens=400) as slow:
        stream = events(slow)
        next(stream)
        for _ in range(20):
            assert generate(server, "vllm", "x").status == 200
        assert sum(len(text) for text in texts(stream)) == 399 * 65536


def test_tokens_and_the_time_to_the_first_are_counted(server):
    names = ["input_tokens_total", "output_tokens_total", "time_to_first_token_seconds_count"]

    def counts():
        metrics = server.metrics()
        return np.array([metrics[f'shoal_llm_{x}{{model="hf",version="1"}}'] for x in names])

    before = counts()
    generate(server, "hf", "a b c", max_tokens=5)
    assert (counts() - before).tolist() == [3, 5, 1]


def test_vllm_is_on_a_private_socket_with_a_key_and_no_telemetry(server, engines):
    (started,) = [one for one in engines.noted("started") if "org/vllm" in one["argv"]]
    (socket,) = [Path(one[6:]) for one in started["argv"] if one.startswith("--uds=")]
    assert stat.S_IMODE(socket.parent.stat().st_mode) == 0o700
    assert started["variables"]["VLLM_API_KEY"] not in " ".join(started["argv"])
    assert (
        started["variables"]["VLLM_NO_USAGE_STATS"] == started["variables"]["DO_NOT_TRACK"] == "1"
    )
    assert "HTTP/1.1" not in server.log

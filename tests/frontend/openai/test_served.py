"""OpenAI's routes on a real server, called by the official client."""

import base64
import json

import numpy as np
import openai
import pytest

from tests.support.clients.otlp import Receiver, new_trace
from tests.support.clients.raw_http import Client, exchange, head, post
from tests.support.server import Server, wait_for
from tests.support.servers.openai_models import populate

# The official client marks `completions.create` as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

KEY = "sk-hunter2"
BEARER = f"Authorization: Bearer {KEY}"
HELLO = [{"role": "user", "content": "héllo"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("openai")
    populate(folder / "models")
    (folder / "key").write_text(f"{KEY}\n")
    flags = ["--http-max-input-size=100000", "--access-log=true"]
    flags += [f"--http-restricted-api=inference,metadata:Authorization@{folder}/key"]
    flags += ["--http-header-forward-pattern=^(x-tenant|authorization)$"]
    with (
        Receiver() as receiver,
        Server(
            folder / "models", *flags, *receiver.flags(), env={"NOTES_DIR": str(folder)}
        ) as server,
    ):
        server.desk, server.receiver = folder, receiver
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"http://{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


def text_of(client, model, prompt, **fields):
    return client.completions.create(model=model, prompt=prompt, **fields).choices[0].text


def error_of(call, **fields):
    with pytest.raises(openai.APIStatusError) as caught:
        call(**fields)
    return caught.value


def events(server, **body):
    reply = server.post("/v1/completions", body | {"stream": True}, dict([BEARER.split(": ")]))
    assert reply.headers["Content-Type"] == "text/event-stream; charset=utf-8"
    *found, rest = reply.body.decode().split("\n\n")
    assert rest == "" and all(one.startswith("data: ") and "\n" not in one for one in found)
    return [one.removeprefix("data: ") for one in found]


def test_the_models_are_those_that_some_route_can_use(client):
    names = ["measurer", "parrot", "speaker", "unbatched", "writer"]
    assert [model.id for model in client.models.list()] == names
    assert client.models.retrieve("parrot") == client.models.list().data[1]
    for name, cause in [("identity", "neither generates nor embeds"), ("absent", "unknown model")]:
        error = error_of(client.models.retrieve, model=name)
        assert (error.status_code, error.code) == (404, "model_not_found")
        assert cause in error.message


def test_an_engine_gets_every_field_but_those_that_are_null(client):
    fields = {"model": "speaker", "messages": HELLO, "temperature": 0.5, "stop": ["."]}
    reply = client.chat.completions.create(**fields, seed=None, extra_body={"top_k": 3})
    assert json.loads(reply.choices[0].message.content) == fields | {"top_k": 3}
    assert json.loads(text_of(client, "speaker", ["a"])) == {"model": "speaker", "prompt": "a"}


def test_an_engines_chunks_are_events_and_done_follows_them(server, client):
    fields = {"model": "speaker", "messages": HELLO, "stream": True}
    first, last = client.chat.completions.create(**fields)
    assert first.choices[0].finish_reason is None
    assert json.loads(last.choices[0].delta.content) == fields
    assert events(server, model="speaker", prompt="a")[2:] == ["[DONE]"]


@pytest.mark.parametrize("stream", [False, True])
def test_an_error_before_the_first_chunk_has_its_own_status(client, stream):
    error = error_of(client.completions.create, model="speaker", prompt="refuse", stream=stream)
    assert (error.status_code, error.type) == (400, "invalid_request_error")
    assert "no such luck" in error.message


def test_an_error_in_mid_stream_is_the_last_event(server, client):
    chunks = client.completions.create(model="speaker", prompt="fail", stream=True)
    next(chunks)
    with pytest.raises(openai.APIError, match="no such luck"):
        next(chunks)
    _, last = events(server, model="speaker", prompt="fail")
    assert json.loads(last)["error"]["type"] == "server_error"


@pytest.mark.parametrize(
    ("prompt", "cause"), [("babble", "not JSON"), ("be silent", "no response")]
)
def test_a_model_that_breaks_the_protocol_is_blamed(client, prompt, cause):
    error = error_of(client.completions.create, model="speaker", prompt=prompt)
    assert error.status_code == 500 and cause in error.message


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_cancels(server, stream):
    body = json.dumps({"model": "speaker", "prompt": "linger", "stream": stream}).encode()
    with Client(server, post("/v1/completions", body, BEARER)) as connection:
        wait_for((server.desk / "began").exists)
        assert not stream or connection.peek().startswith(b"HTTP/1.1 200")
    wait_for((server.desk / "cancelled").exists, "the cancellation", limit_s=20)
    for note in ("began", "cancelled"):
        (server.desk / note).unlink()


def test_an_http_1_0_stream_ends_by_closing(server):
    body = b'{"model": "parrot", "prompt": "a", "stream": true}'
    request = post("/v1/completions", body, BEARER, "Connection: keep-alive", version="1.0")
    with Client(server, request) as connection:
        assert connection.rest().endswith(b"}\n\ndata: [DONE]\n\n")


def test_a_model_with_only_text_in_and_out_completes(client):
    reply = client.completions.create(model="parrot", prompt="héllo", temperature=1, n=1)
    assert (reply.object, reply.model, reply.usage) == ("text_completion", "parrot", None)
    assert [(one.text, one.finish_reason) for one in reply.choices] == [("héllo", "stop")]
    chunks = client.completions.create(model="parrot", prompt="héllo", stream=True)
    choices = [(one.choices[0].text, one.choices[0].finish_reason) for one in chunks]
    assert choices == [("héllo", None), ("", "stop")]


def test_responses_are_joined_and_counted_even_if_they_split_a_character(client):
    fields = {"model": "writer", "prompt": "héllo", "max_tokens": 4}
    whole = client.completions.create(**fields)
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == ("hél", "length")
    usage = {"prompt_tokens": 6, "completion_tokens": 4, "total_tokens": 10}
    assert whole.usage.to_dict() == usage

    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.completions.create(**fields, **options)
    assert [one.choices[0].text for one in chunks] == ["h", "é", "l", ""]
    assert [one.choices[0].finish_reason for one in chunks] == [None, None, None, "length"]
    assert (last.choices, last.usage.to_dict()) == ([], usage)
    assert {one.id for one in chunks} == {last.id} != {whole.id}


def test_a_setting_goes_to_its_own_input_or_else_to_sampling_parameters(client):
    text = text_of(client, "writer", "inputs", top_p=0.5, stop=["a", "b"], temperature=1, user="me")
    assert json.loads(text) == {
        "top_p": [0.5],
        "stop_words": ["a", "b"],
        "sampling_parameters": ['{"temperature":1}'],
        "stream": [False],
        "exclude_input_in_output": [True],
    }


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"max_tokens": 5}, "max_tokens"),
        ({"temperature": 0}, "temperature"),
        ({"extra_body": {"top_k": 1}}, "top_k"),
        ({"prompt": ["a", "b"]}, "prompt"),
        ({"stream": True, "stream_options": {"include_usage": True}}, "stream_options"),
        ({"model": "writer", "n": 2}, "n"),
        ({"model": "writer", "logprobs": 0}, "logprobs"),
        ({"model": "measurer"}, "model"),
    ],
)
def test_what_a_model_cannot_do_is_refused_by_name(client, fields, param):
    error = error_of(client.completions.create, **{"model": "parrot", "prompt": "a"} | fields)
    assert (error.status_code, error.param) == (400, param)
    assert f"model '{fields.get('model', 'parrot')}'" in error.body["message"]


def test_a_model_without_a_chat_template_says_where_to_go(client):
    error = error_of(client.chat.completions.create, model="parrot", messages=HELLO)
    assert error.status_code == 400 and "/v1/completions" in error.message


def test_a_list_longer_than_a_batch_is_embedded_in_order(client):
    texts = ["a " * count for count in range(1, 31)]
    reply = client.embeddings.create(model="measurer", input=texts)
    expected = [[2 * count, 24.25, 4 if count <= 28 else 2] for count in range(1, 31)]
    assert [(one.index, one.embedding) for one in reply.data] == list(enumerate(expected))
    assert (reply.model, reply.usage.prompt_tokens) == ("measurer", sum(range(31)))


def test_an_ensemble_that_does_not_batch_embeds_in_both_encodings(client):
    fields = {"model": "unbatched", "dimensions": 3}
    floats = client.embeddings.create(**fields, input=["a", "bb"], encoding_format="float")
    assert [one.embedding for one in floats.data] == [[1, 24.25, 1], [2, 24.5, 1]]
    (packed,) = client.embeddings.create(**fields, input="bb", encoding_format="base64").data
    assert np.frombuffer(base64.b64decode(packed.embedding), "<f4").tolist() == [2, 24.5, 1]


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"input": ["a"] * 20 + ["fail"] + ["a"] * 20}, 500, "no such luck"),
        ({"dimensions": 2}, 400, "have 3 dimensions"),
        ({"model": "parrot"}, 400, "does not embed text"),
        ({"model": "absent"}, 404, "unknown model"),
    ],
)
def test_embeddings_fail_as_a_whole(client, fields, status, cause):
    error = error_of(client.embeddings.create, **{"model": "measurer", "input": "a"} | fields)
    assert error.status_code == status and cause in error.message


def test_the_clients_key_is_checked(client):
    stranger = client.with_options(api_key="sk-guess")
    for error in (
        error_of(stranger.models.list),
        error_of(stranger.completions.create, model="parrot", prompt="a"),
        error_of(stranger.embeddings.create, model="measurer", input="a" * 90_000),
    ):
        assert (error.status_code, error.code) == (401, "invalid_api_key")
        assert type(error).__name__ == "AuthenticationError"
        assert "The API key is missing or wrong" in error.message
        assert error.response.headers["WWW-Authenticate"] == "Bearer"


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (post("/v1/responses", b"{}", BEARER), 404),
        (head("/v1", method="GET"), 404),
        (head("/v1/completions", BEARER, method="GET"), 405),
        (post("/v1/models", b"{}", BEARER), 405),
        (post("/v1/completions", b"{", BEARER), 400),
        (post("/v1/embeddings", b"{}", BEARER, "Content-Encoding: gzip"), 400),
        (post("/%761/embeddings", b"{}"), 401),
        (head("/v1/chat/completions", BEARER, "Content-Length: 100001"), 413),
        (head("/v1/models", BEARER, *[f"X-{n}: {'a' * 4000}" for n in range(9)]), 431),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_every_error_under_v1_has_openais_shape(server, request_, status):
    reply = exchange(server, request_)
    assert reply.status == status
    assert reply.error.keys() == {"message", "type", "param", "code"}
    assert reply.error["type"] == "invalid_request_error"


def test_errors_elsewhere_keep_tritons_shape(server):
    assert server.get("/v10/models").error == "there is no route '/v10/models'"


def test_headers_traces_and_the_access_log_work_as_for_any_inference(server, client):
    trace, headers = new_trace()
    text = text_of(client, "speaker", "parameters", extra_headers=headers | {"x-tenant": "blue"})
    assert json.loads(text) == {"x-tenant": "blue"}
    assert "speaker" in [span.name for span in server.receiver.trace(trace)]
    server.wait_for_log(r"model=speaker client=\S+ method=POST path=/v1/completions status=200")
    assert KEY not in server.log


def test_a_frontend_without_a_scheduler_asks_clients_to_try_again():
    with Server(None, command="frontend", ready=False) as server:
        reply = server.post("/v1/completions", {"model": "any", "prompt": "a"})
    assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
    assert reply.error["type"] == "server_error"

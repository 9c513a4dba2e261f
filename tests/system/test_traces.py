"""Spans reach an OTLP receiver with the right parents."""

import http.client
import json
import time
from contextlib import closing

import pytest

from tests.support.clients.otlp import CLIENT_SPAN, Receiver, infer, new_trace, tree, write_models
from tests.support.server import HOST, Server, wait_for

RAN = "compute queue"
SETTING = "/v2/trace/setting"


@pytest.fixture(scope="module")
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def server(receiver, tmp_path_factory):
    flags = ["--cache-config=local,size=1MiB"]
    flags += receiver.flags("opentelemetry,resource=team=a=b")
    env = {"OTEL_RESOURCE_ATTRIBUTES": "team=other,rack=7"}
    with Server(write_models(tmp_path_factory.mktemp("models")), *flags, env=env) as server:
        yield server


def named(spans, name):
    return [span for span in spans if span.name == name]


@pytest.mark.parametrize(
    ("action", "relay"),
    [
        ("named", f"relay(compute leaf({RAN}) queue)"),
        ("implied", f"relay(compute leaf({RAN}) queue)"),
        ("detached", f"relay({RAN})"),
    ],
)
def test_an_ensemble_with_a_bls_step_is_one_nested_trace(server, receiver, action, relay):
    trace, headers = new_trace()
    headers["TraceState"] = "a=1, b@c=x y"
    request_id = 'a"\n<b>'
    before_ns = time.time_ns()
    reply = infer(server, "chain", action, headers=headers, id=request_id)
    spans = receiver.trace(trace)
    assert tree(spans) == f"InferRequest(chain(leaf({RAN}) {relay}))"

    by_id = {span.id: span for span in spans}
    (root,), (step,) = named(spans, "InferRequest"), named(spans, "relay")
    assert abs(root.start_ns - before_ns) < 60e9
    for span in spans:
        parent = by_id.get(span.parent, root)
        assert parent.start_ns <= span.start_ns <= span.end_ns <= parent.end_ns
        assert (span.state, span.error) == ("a=1,b@c=x y", None)
    assert {"service.name": "shoal", "team": "a=b", "rack": "7"}.items() <= root.resource.items()
    for prefix in ("", "triton."):
        found = [step.attributes[prefix + key] for key in ("model_name", "model_version")]
        assert (found, step.attributes[f"{prefix}request_id"]) == (["relay", 1], request_id)
    roles = {span.attributes["shoal.role"] for span in named(spans, "leaf")}
    assert roles == ({"step"} if action == "detached" else {"step", "call"})
    context = {"traceparent": f"00-{trace}-{step.id}-01", "tracestate": "a=1,b@c=x y"}
    assert json.loads(reply.outputs["OUTPUT0"][0]) == context


def test_a_request_of_another_trace_hits_the_cache_and_is_marked(server, receiver):
    (first, headers), (second, compressed) = new_trace(), new_trace()
    infer(server, "leaf", "twice", headers=headers)
    infer(server, "leaf", "twice", headers=compressed | {"Accept-Encoding": "gzip"})  # Via Falcon.
    assert tree(receiver.trace(first)) == f"InferRequest(leaf({RAN}))"
    spans = receiver.trace(second)
    assert tree(spans) == "InferRequest(leaf)"
    assert named(spans, "leaf")[0].attributes["shoal.cache_hit"] is True


def test_each_piece_of_a_split_request_has_a_span(server, receiver):
    trace, headers = new_trace()
    infer(server, "leaf", "a", "b", "c", headers=headers)
    spans = receiver.trace(trace)
    assert tree(spans) == f"InferRequest(leaf(leaf({RAN}) leaf({RAN})))"
    marks = [span.attributes for span in named(spans, "leaf")]
    pieces = {one.get("shoal.piece"): one["shoal.rows"] for one in marks}
    assert pieces == {None: 3, 1: 2, 2: 1}


@pytest.mark.parametrize(
    ("model", "rows", "failed", "text"),
    [
        ("chain", ["raise"], ["InferRequest", "chain", "compute", "relay"], "kaboom"),
        ("relay", [], ["InferRequest"], "batch"),
        ("absent", ["a"], ["InferRequest"], "unknown model"),
    ],
)
def test_an_error_is_the_status_of_the_spans_it_passed(server, receiver, model, rows, failed, text):
    trace, headers = new_trace()
    assert infer(server, model, *rows, headers=headers).status != 200
    errors = [span for span in receiver.trace(trace) if span.error]
    assert sorted(span.name for span in errors) == failed
    assert all(text in span.error for span in errors)


@pytest.mark.parametrize(
    ("route", "text", "error"),
    [
        ("generate", "a", None),
        ("generate_stream", "a b", None),
        ("generate_stream", "a fail b", "kaboom"),
    ],
)
def test_a_stream_is_one_trace(server, receiver, route, text, error):
    trace, headers = new_trace()
    assert server.post(f"/v2/models/words/{route}", {"INPUT0": text}, headers).status == 200
    spans = receiver.trace(trace)
    assert tree(spans) == f"InferRequest(words({RAN}))"
    assert named(spans, "InferRequest")[0].error == error
    assert bool(named(spans, "words")[0].error) == bool(error)


def test_a_client_that_hangs_up_ends_its_span(server, receiver):
    trace, headers = new_trace()
    with closing(http.client.HTTPConnection(HOST, server.port)) as connection:
        connection.request(
            "POST", "/v2/models/words/generate_stream", '{"INPUT0":"a hang"}', headers
        )
        connection.getresponse().close()
    assert "cancelled" in named(receiver.trace(trace), "InferRequest")[0].error


def test_a_malformed_parent_begins_a_new_trace(server, receiver):
    receiver.spans.clear()
    infer(server, "leaf", "a", headers={"traceparent": f"00-{'0' * 32}-{CLIENT_SPAN}-01"})
    (root,) = wait_for(receiver.roots)
    assert (root.parent, int(root.trace, 16) > 0) == ("", True)


def test_settings_take_effect_at_once_but_a_sampled_parent_is_always_traced(server, receiver):
    receiver.spans.clear()
    path = "/v2/models/relay/trace/setting"
    assert server.post(path, {"trace_rate": "2", "trace_count": "2"}).json["trace_count"] == "2"
    contexts = [infer(server, "relay", "a", id=str(n)).outputs["OUTPUT0"] for n in range(7)]
    trace, headers = new_trace()
    infer(server, "relay", "a", headers=headers, id="forced")
    receiver.trace(trace)
    assert [root.attributes["request_id"] for root in receiver.roots()] == ["1", "3", "forced"]
    assert [n for n, context in enumerate(contexts) if context != ["None"]] == [1, 3]
    assert (server.get(path).json["trace_count"], server.get(SETTING).json["trace_count"]) == (
        "0",
        "-1",
    )

    server.post(path, {"trace_level": ["OFF"]})
    assert infer(server, "relay", "a", headers=headers).outputs["OUTPUT0"] == ["None"]
    cleared = server.post(path, dict.fromkeys(["trace_level", "trace_rate", "trace_count"])).json
    assert cleared == {
        "trace_level": ["TIMESTAMPS"],
        "trace_rate": "1",
        "trace_count": "-1",
        "trace_mode": "opentelemetry",
        "url": receiver.url,
        "resource": "team=a=b",
        "bsp_max_queue_size": "2048",
        "bsp_schedule_delay": "5",
        "bsp_max_export_batch_size": "512",
    }
    assert server.post(SETTING, {"trace_file": "spans.json"}).status == 501
    assert {"trace", "logging"} <= set(server.get("/v2").json["extensions"])

"""What is refused before any model is asked, and which tensors make a model an embedder."""

import json

import pytest

from shoal.config.model import ModelSpec, TensorSpec
from shoal.errors import ShoalError
from shoal.frontend.openai.capabilities import embedder_of
from shoal.frontend.openai.fields import read_chat, read_completion, read_embedding
from shoal.frontend.statuses import FieldError

VALID = {
    read_completion: {"model": "m", "prompt": "a"},
    read_chat: {"model": "m", "messages": [{"role": "user", "content": "a"}]},
    read_embedding: {"model": "m", "input": ["a"]},
}


@pytest.mark.parametrize(
    ("read", "field", "value", "cause"),
    [
        (read_completion, "model", None, "needs 'model'"),
        (read_completion, "prompt", [], "a string, or a list"),
        (read_completion, "messages", [], "belongs on /v1/chat/completions"),
        (read_completion, "max_tokens", 0, "an integer from 1"),
        (read_completion, "max_tokens", True, "not True"),
        (read_completion, "seed", 2**80, "an integer from"),
        (read_completion, "temperature", "0", "a number from 0 to 2, not '0'"),
        (read_completion, "temperature", 10**400, "a number from 0 to 2"),
        (read_completion, "stop", ["a", ""], r"see stop\[1\]"),
        (read_completion, "stream", 1, "true or false"),
        (read_completion, "stream_options", {}, "needs 'stream'"),
        (read_chat, "prompt", "a", "belongs on /v1/completions"),
        (read_chat, "messages", [], "one or more"),
        (read_chat, "messages", [{"role": "user"}], r"messages\[0\].*needs 'content'"),
        (read_chat, "messages", [{"role": "x" * 9999, "content": ""}], r"messages\[0\].role"),
        (read_embedding, "input", [[1, 2]], "not token ids"),
        (read_embedding, "input", "", "none of them empty"),
        (read_embedding, "input", ["a"] * 2049, "1 to 2048"),
        (read_embedding, "encoding_format", "int8", "'float' or 'base64'"),
        (read_embedding, "stream", True, "has no field 'stream'"),
    ],
    ids=lambda value: str(getattr(value, "__name__", value))[:20],
)
def test_a_bad_field_is_named(read, field, value, cause):
    with pytest.raises(FieldError, match=cause) as caught:
        read(json.dumps(VALID[read] | {field: value}).encode())
    assert caught.value.field == field and len(caught.value.message) < 400


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"[]", "JSON object"),
        (b'{"model": "m", "prompt": "\\ud800"}', "not valid Unicode"),
        (b'{"model": "m", "prompt": "a", "top_k": NaN}', "not finite"),
    ],
)
def test_what_no_engine_could_read_is_refused(body, cause):
    with pytest.raises(ShoalError, match=cause):
        read_completion(body)


def test_a_body_may_be_saved_with_a_byte_order_mark():
    body = json.dumps(VALID[read_chat], indent="\t").replace("\n", "\r\n").encode("utf-8-sig")
    assert read_chat(body) == VALID[read_chat]


@pytest.mark.parametrize(
    ("max_batch_size", "outputs", "vector"),
    [
        (8, {"y": (384,)}, "y"),
        (8, {"y": (-1,)}, "y"),
        (0, {"y": (-1, 384)}, "y"),
        (8, {"tokens": (-1, 384), "sentence_embedding": (384,)}, "sentence_embedding"),
        (8, {"token_embeddings": (-1, 384), "sentence_embedding": (384,)}, "sentence_embedding"),
        (8, {"y": (-1, 384)}, None),
        (8, {"score": (1,)}, None),
        (0, {"scores": (-1,), "best": (1,)}, None),
    ],
)
def test_an_embedder_gives_one_vector_for_a_text(max_batch_size, outputs, vector):
    tensors = tuple(TensorSpec(name, "FP32", dims) for name, dims in outputs.items())
    spec = ModelSpec("m", "python", max_batch_size, (TensorSpec("x", "BYTES", (-1,)),), tensors)
    embedder = embedder_of(spec)
    assert (embedder and embedder.vector.name) == vector

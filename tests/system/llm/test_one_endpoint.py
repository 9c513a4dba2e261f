"""The search example's RAG ensemble, alone and beside an image pipeline and an XGBoost model."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution

import numpy as np
import pytest

from tests.support.examples import ROOT, run, run_curl_in_readme
from tests.support.model_files.tree_models import FEATURES, ROWS
from tests.support.server import tensor

pytestmark = [
    pytest.mark.llm,
    pytest.mark.timeout(900),
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),  # Of `completions.create`.
]

QUESTION = "Which animal preys on sea urchins?"
ASKED = {"model": "answer", "prompt": QUESTION, "max_tokens": 40, "temperature": 0}
PHOTO = "matplotlib/mpl-data/sample_data/grace_hopper.jpg"


def test_an_answer_is_written_from_the_passages_that_the_search_finds(server, client):
    found = server.infer("search", tensor("query", "BYTES", [1], [QUESTION])).outputs["passages"]
    generated = json.loads(run_curl_in_readme("search", server, "answer/generate"))
    assert generated["passages"] == found
    assert "otter" in generated["text_output"]

    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.completions.create(**ASKED, **options)
    assert len(chunks) > 4
    assert "".join(one.choices[0].text for one in chunks) == generated["text_output"]
    assert last.usage.prompt_tokens == generated["num_input_tokens"]
    assert last.usage.completion_tokens == generated["num_output_tokens"]


def test_embeddings_of_more_texts_than_a_batch_are_what_infer_gives(server, client):
    texts = (ROOT / "examples/search/pipeline/search/1/corpus.txt").read_text().splitlines()
    reply = client.embeddings.create(model="embed", input=texts)
    direct = [
        server.infer("embed", tensor("text", "BYTES", [1, 1], [one])).outputs for one in texts
    ]
    assert len(texts) > 16
    vectors = [one.embedding for one in reply.data]
    np.testing.assert_allclose(vectors, [one["embedding"] for one in direct], atol=1e-5)
    assert reply.usage.prompt_tokens == sum(one["num_input_tokens"][0] for one in direct)


def test_one_server_answers_a_question_classifies_a_photo_and_runs_a_forest_at_once(
    server, client, forest
):
    def classify():
        photo = distribution("matplotlib").locate_file(PHOTO)
        return run(sys.executable, "examples/images/client.py", photo, "--url", server.url)

    def predict():
        rows = tensor("input__0", "FP32", [len(ROWS), FEATURES], ROWS.ravel().tolist())
        return server.infer("forest", rows).outputs["output__0"]

    endless = {"prompt": "1, 2, 3, 4, 5,", "max_tokens": 6000, "temperature": 0, "stream": True}
    # The ensemble's engine is at work throughout, whichever of the three is quickest.
    with client.completions.create(model="generator", **endless), ThreadPoolExecutor() as threads:
        answer = threads.submit(client.completions.create, **ASKED)
        classes, predictions = threads.submit(classify), threads.submit(predict)
    assert "otter" in answer.result().choices[0].text
    assert classes.result().splitlines()[0].endswith("military uniform")
    np.testing.assert_allclose(predictions.result(), forest.inplace_predict(ROWS), atol=1e-5)

"""The sentiment example, against DistilBERT run directly."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.examples import DirectTextModel, download, run, run_curl_in_readme
from tests.support.server import Server, tensor

pytestmark = [pytest.mark.download, pytest.mark.timeout(600)]

PRAISE = "A warm, funny film that I would gladly see again."
COMPLAINT = "The soup was cold and the waiter was rude."
MIXED = (
    "The café is naïve, loud and slow, and yet, "
    "for reasons that I cannot explain, I return every week."
)

# What Transformers 5.27 gives for the published model. These check the export itself.
PUBLISHED = {
    PRAISE: ("POSITIVE", 0.999892),
    COMPLAINT: ("NEGATIVE", 0.999596),
    MIXED: ("NEGATIVE", 0.992988),
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return download("sentiment", tmp_path_factory.mktemp("sentiment"))


@pytest.fixture(scope="module")
def server(repository):
    with Server(repository) as server:
        yield server


def classify(server, *texts):
    outputs = server.infer("sentiment", tensor("text", "BYTES", [len(texts), 1], texts)).outputs
    return list(zip(outputs["label"], outputs["score"], strict=True))


def verdict(label, score):
    return label, pytest.approx(score, abs=1e-5)


def test_texts_of_different_lengths_in_one_request_get_the_published_models_verdicts(server):
    assert classify(server, *PUBLISHED) == [verdict(*one) for one in PUBLISHED.values()]


def test_concurrent_clients_get_what_onnx_runtime_gives_and_share_batches(server, repository):
    distilbert = DirectTextModel(repository, "distilbert")
    expected = []
    for text in PUBLISHED:
        odds = np.exp(distilbert(text))
        expected.append([verdict(["NEGATIVE", "POSITIVE"][odds.argmax()], odds.max() / odds.sum())])

    runs_before = server.statistics("distilbert")["execution_count"]
    with ThreadPoolExecutor(12) as threads:
        served = list(threads.map(lambda text: classify(server, text), [*PUBLISHED] * 8))

    assert served == expected * 8
    assert server.statistics("distilbert")["execution_count"] - runs_before < len(served)


def test_a_text_too_long_for_the_model_is_judged_by_its_start(server):
    ((label, _),) = classify(server, "Wonderful! " * 300 + "Awful! " * 3000)
    assert label == "POSITIVE"


def test_the_readmes_curl_command_gets_a_label_and_a_score(server):
    reply = json.loads(run_curl_in_readme("sentiment", server))
    outputs = {output["name"]: output["data"] for output in reply["outputs"]}
    assert (*outputs["label"], *outputs["score"]) == verdict(*PUBLISHED[PRAISE])


def test_the_node_client_prints_a_line_for_each_text(server):
    client = "examples/sentiment/client.mjs"
    printed = run("node", client, PRAISE, COMPLAINT, SHOAL_URL=f"http://{server.url}")
    assert printed.splitlines() == [f"POSITIVE 0.9999 {PRAISE}", f"NEGATIVE 0.9996 {COMPLAINT}"]

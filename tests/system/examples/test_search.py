"""The search example, against its two models run directly."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.examples import DirectTextModel, download, run_curl_in_readme
from tests.support.server import Server, tensor

pytestmark = [pytest.mark.download, pytest.mark.timeout(600)]

CLEAR = "Why is octopus blood blue?"
CLOSE = "Which animal preys on sea urchins?"
QUERIES = [CLEAR, CLOSE, "What do herring eat?", "how do whales catch herring"]

# What Transformers 5.27 gives for the published models. These check the export itself.
CLEAR_SIMILARITIES = [0.77582, 0.46121, 0.41912]
CLOSE_LOGITS = [6.40206, 0.55280, -1.65056]


class DirectSearch:
    def __init__(self, repository):
        self._minilm = DirectTextModel(repository, "minilm")
        self._cross_encoder = DirectTextModel(repository, "cross_encoder")
        corpus = (repository / "search/1/corpus.txt").read_text().splitlines()
        self._index = {passage: self._embed(passage) for passage in corpus}

    def nearest(self, query):
        """Each passage's similarity, highest first."""
        embedding = self._embed(query)
        return ranked({passage: vector @ embedding for passage, vector in self._index.items()})

    def outputs(self, query):
        scores = self.nearest(query)
        first, second, *_ = scores.values()
        if reranked := first - second < 0.15:
            candidates = list(scores)[:8]
            scores = ranked({one: self._cross_encoder((query, one))[0] for one in candidates})
        return {
            "passages": list(scores)[:3],
            "scores": pytest.approx(list(scores.values())[:3], abs=1e-4),
            "reranked": [reranked],
        }

    def _embed(self, text):
        mean = self._minilm(text).mean(axis=0)
        return mean / np.linalg.norm(mean)


def ranked(scores):
    return dict(sorted(scores.items(), key=lambda item: -item[1]))


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return download("search", tmp_path_factory.mktemp("search"))


@pytest.fixture(scope="module")
def server(repository):
    with Server(repository) as server:
        yield server


@pytest.fixture(scope="module")
def direct(repository):
    return DirectSearch(repository)


def search(server, query):
    return server.infer("search", tensor("query", "BYTES", [1], [query])).outputs


def pairs_scored(server):
    return server.statistics("cross_encoder")["inference_count"]


def test_a_clear_winner_is_returned_without_running_the_reranker(server):
    before = pairs_scored(server)
    outputs = search(server, CLEAR)

    assert outputs["reranked"] == [False]
    assert outputs["passages"][0].startswith("An octopus has three hearts")
    assert outputs["scores"] == pytest.approx(CLEAR_SIMILARITIES, abs=1e-4)
    assert pairs_scored(server) == before


def test_the_reranker_overturns_a_close_call(server, direct):
    before = pairs_scored(server)
    outputs = search(server, CLOSE)

    assert next(iter(direct.nearest(CLOSE))).startswith("Sea urchins scrape algae")
    assert outputs["reranked"] == [True]
    assert outputs["passages"][0].startswith("Sea otters eat sea urchins")
    assert outputs["scores"] == pytest.approx(CLOSE_LOGITS, abs=1e-4)
    assert pairs_scored(server) == before + 8


def test_concurrent_clients_get_what_onnx_runtime_gives(server, direct):
    with ThreadPoolExecutor(8) as threads:
        served = list(threads.map(lambda query: search(server, query), QUERIES * 4))
    assert served == [direct.outputs(query) for query in QUERIES] * 4


def test_the_readmes_curl_command_gets_the_reranked_passages(server, direct):
    reply = json.loads(run_curl_in_readme("search", server))
    assert {output["name"]: output["data"] for output in reply["outputs"]} == direct.outputs(CLOSE)

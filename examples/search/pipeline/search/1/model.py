"""Finds the passages nearest to a query, and reranks them unless one is clearly the best."""

import json
from functools import cached_property
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

CANDIDATES = 8
RESULTS = 3
EMBED_BATCH_SIZE = 16  # The max_batch_size of `embed`.


def call(model, inputs, output):
    """Run another model of this server, and return one of its outputs."""
    tensors = [pb_utils.Tensor(name, array) for name, array in inputs.items()]
    request = pb_utils.InferenceRequest(
        model_name=model, inputs=tensors, requested_output_names=[output]
    )
    response = request.exec()
    if response.has_error():
        raise pb_utils.TritonModelException(response.error().message())
    return pb_utils.get_output_tensor_by_name(response, output).as_numpy()


def embed(texts):
    return call("embed", {"text": np.array([[text] for text in texts], object)}, "embedding")


def rerank(query, passages):
    pairs = np.array([[query, passage] for passage in passages], object)
    return call("rerank", {"pair": pairs}, "relevance").ravel()


def best(count, passages, scores):
    order = np.argsort(-scores)[:count]
    return passages[order], scores[order]


class TritonPythonModel:
    def initialize(self, args):
        parameters = json.loads(args["model_config"])["parameters"]
        self.clear_lead = float(parameters["clear_lead"]["string_value"])
        corpus = Path(__file__).with_name("corpus.txt").read_bytes()
        self.corpus = np.array(corpus.splitlines(), object)

    @cached_property
    def index(self):
        """Built by the first search, because `embed` may not have loaded during `initialize`."""
        starts = range(0, len(self.corpus), EMBED_BATCH_SIZE)
        return np.concatenate([embed(self.corpus[i : i + EMBED_BATCH_SIZE]) for i in starts])

    def execute(self, requests):
        return [self.search(request) for request in requests]

    def search(self, request):
        (query,) = pb_utils.get_input_tensor_by_name(request, "query").as_numpy()
        passages, scores = best(CANDIDATES, self.corpus, self.index @ embed([query])[0])
        close_call = scores[0] - scores[1] < self.clear_lead
        if close_call:
            scores = rerank(query, passages)
        passages, scores = best(RESULTS, passages, scores)
        outputs = {"passages": passages, "scores": scores, "reranked": np.array([close_call])}
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor(name, array) for name, array in outputs.items()]
        )

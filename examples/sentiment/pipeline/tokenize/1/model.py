"""Turns each text into DistilBERT's token ids."""

from pathlib import Path

import numpy as np
import tokenizers
import triton_python_backend_utils as pb_utils


def load_tokenizer(path):
    """Only requests of the same shape share a batch, so lengths are rounded up to a few values."""
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    if not hasattr(tokenizer, "compile"):  # Before 1.0, which is what transformers installs.
        tokenizer.enable_truncation(512)
        tokenizer.enable_padding(pad_to_multiple_of=16)
        return tokenizer
    tokenizer.truncation = tokenizers.Truncation(max_length=512)
    tokenizer.padding = tokenizers.Padding(pad_to_multiple_of=16)
    return tokenizer.compile()


class TritonPythonModel:
    def initialize(self, args):
        self.tokenizer = load_tokenizer(Path(__file__).with_name("tokenizer.json"))

    def execute(self, requests):
        return [self.tokenize(request) for request in requests]

    def tokenize(self, request):
        texts = pb_utils.get_input_tensor_by_name(request, "text").as_numpy()
        rows = self.tokenizer.encode_batch([text.decode(errors="replace") for text in texts.flat])
        ids = np.array([row.ids for row in rows], np.int64)
        mask = np.array([row.attention_mask for row in rows], np.int64)
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor("input_ids", ids), pb_utils.Tensor("attention_mask", mask)]
        )

"""Turns each text into DistilBERT's token ids."""

from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils
from tokenizers import Padding, Tokenizer, Truncation


class TritonPythonModel:
    def initialize(self, args):
        tokenizer = Tokenizer.from_file(Path(__file__).with_name("tokenizer.json"))
        tokenizer.truncation = Truncation(max_length=512)
        # Only requests of the same shape share a batch, so lengths are rounded up to a few values.
        tokenizer.padding = Padding(pad_to_multiple_of=16)
        self.tokenizer = tokenizer.compile()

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

"""Turns each text, or each pair of texts, into BERT's token ids."""

from pathlib import Path

import numpy as np
import tokenizers
import triton_python_backend_utils as pb_utils


def load_tokenizer(path):
    """Only requests of the same shape share a batch, so lengths are rounded up to a few values."""
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    if not hasattr(tokenizer, "compile"):  # Before 1.0, which is what transformers installs.
        tokenizer.enable_truncation(256)
        tokenizer.enable_padding(pad_to_multiple_of=16)
        return tokenizer
    tokenizer.truncation = tokenizers.Truncation(max_length=256)
    tokenizer.padding = tokenizers.Padding(pad_to_multiple_of=16)
    return tokenizer.compile()


def text_or_pair(row):
    texts = [text.decode(errors="replace") for text in row]
    return texts[0] if len(texts) == 1 else texts


class TritonPythonModel:
    def initialize(self, args):
        self.tokenizer = load_tokenizer(Path(__file__).with_name("tokenizer.json"))

    def execute(self, requests):
        return [self.tokenize(request) for request in requests]

    def tokenize(self, request):
        texts = pb_utils.get_input_tensor_by_name(request, "texts").as_numpy()
        rows = self.tokenizer.encode_batch([text_or_pair(row) for row in texts])
        outputs = {
            "input_ids": [row.ids for row in rows],
            "token_type_ids": [row.type_ids for row in rows],
            "attention_mask": [row.attention_mask for row in rows],
        }
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor(name, np.array(values, np.int64)) for name, values in outputs.items()]
        )

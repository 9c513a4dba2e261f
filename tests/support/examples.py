"""Runs an example as its README says, and runs its models without a server for comparison."""

import os
import re
import subprocess
import sys

import numpy as np
from tokenizers import Tokenizer

from tests.support.paths import ROOT


def run(*command, **env):
    """Run a command from the root of the checkout, and return its output."""
    env = {**os.environ, **env}
    return subprocess.check_output(command, cwd=ROOT, env=env, text=True)


def download(example, repository):
    run(sys.executable, "-m", f"examples.{example}.download", "--repository", repository)
    return repository


def run_curl_in_readme(example, server, route=""):
    """Run the README's first curl command whose first line contains `route`."""
    readme = (ROOT / "examples" / example / "README.md").read_text()
    command = re.search(rf"(?ms)^curl [^\n]*{route}.*?(?=^```)", readme)[0]
    return run("sh", "-c", command.replace("127.0.0.1:8000", server.url))


class DirectModel:
    """Runs a model directly in ONNX Runtime. Each call is one row, never padded or batched."""

    def __init__(self, repository, name):
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # This has to come before the import.
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(repository / name / "1/model.onnx", options)

    def __call__(self, **row):
        feed = {one.name: np.array([row[one.name]]) for one in self._session.get_inputs()}
        return self._session.run(None, feed)[0][0]


class DirectTextModel(DirectModel):
    """A `DirectModel` that first tokenizes its text with the example's tokenizer."""

    def __init__(self, repository, name):
        super().__init__(repository, name)
        tokenizer = Tokenizer.from_file(str(repository / "tokenize/1/tokenizer.json"))
        if hasattr(tokenizer, "compile"):
            self._encode = tokenizer.compile().encode
        else:  # Before 1.0, which is what transformers installs.
            self._encode = lambda text_or_pair: tokenizer.encode_batch([text_or_pair])[0]

    def __call__(self, text_or_pair):
        tokens = self._encode(text_or_pair)
        return super().__call__(
            input_ids=tokens.ids,
            token_type_ids=tokens.type_ids,
            attention_mask=tokens.attention_mask,
        )

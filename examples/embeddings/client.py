"""Embed sentences from concurrent clients, and compare with ONNX Runtime run directly."""

import argparse
import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tokenizers
import tritonclient.http as triton
from numpy.typing import NDArray

MODEL = "minilm"
OUTPUT = "last_hidden_state"
TOLERANCE = 1e-4
SENTENCES = (
    "The cat sat on the mat.",
    "A kitten is resting on a rug.",
    "Interest rates rose again this quarter.",
    "The central bank made borrowing more expensive.",
    "How do I reset my password?",
    "I forgot my login and cannot get into my account, although I have tried everything twice.",
    "Herring swim in large groups to confuse predators.",
    "Small fish stay safe by moving together as a shoal.",
)

Tokens = dict[str, NDArray[np.int64]]
Floats = NDArray[np.float32]


def tokenize(model_folder: Path) -> list[Tokens]:
    tokenizer = tokenizers.Tokenizer.from_file(str(model_folder / "tokenizer.json"))
    # Only requests of the same shape share a batch, so lengths are rounded up to a few values.
    if hasattr(tokenizer, "compile"):
        tokenizer.padding = tokenizers.Padding(pad_to_multiple_of=16)
        tokenizer = tokenizer.compile()
    else:  # Before 1.0, which is what transformers installs.
        tokenizer.enable_padding(pad_to_multiple_of=16)
    return [
        {
            "input_ids": np.array([encoding.ids], np.int64),
            "attention_mask": np.array([encoding.attention_mask], np.int64),
            "token_type_ids": np.array([encoding.type_ids], np.int64),
        }
        for encoding in map(tokenizer.encode, SENTENCES)
    ]


def pool(hidden: Floats, tokens: Tokens) -> Floats:
    """A sentence's embedding is the mean of its tokens' vectors, scaled to a length of 1."""
    mean = hidden[tokens["attention_mask"] == 1].mean(axis=0)
    return mean / np.linalg.norm(mean)


def embed_on_server(url: str, sentences: list[Tokens]) -> list[Floats]:
    """One client, which sends one sentence at a time."""
    embeddings = []
    with triton.InferenceServerClient(url) as client:
        for tokens in sentences:
            inputs = [
                triton.InferInput(name, list(array.shape), "INT64").set_data_from_numpy(array)
                for name, array in tokens.items()
            ]
            embeddings.append(pool(client.infer(MODEL, inputs).as_numpy(OUTPUT), tokens))
    return embeddings


def embed_directly(model_folder: Path, sentences: list[Tokens]) -> list[Floats]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # This has to come before the import.
    import onnxruntime

    session = onnxruntime.InferenceSession(model_folder / "1" / "model.onnx")
    return [pool(session.run([OUTPUT], tokens)[0], tokens) for tokens in sentences]


def print_neighbours(embeddings: Floats) -> None:
    similarity = embeddings @ embeddings.T
    for first, second in itertools.combinations(range(len(SENTENCES)), 2):
        if np.argsort(similarity[first])[-2] == second:  # The nearest of all is itself.
            print(f"{similarity[first, second]:.2f}  {SENTENCES[first]}\n      {SENTENCES[second]}")


def print_batches(url: str) -> None:
    with triton.InferenceServerClient(url) as client:
        (statistics,) = client.get_inference_statistics(MODEL)["model_stats"]
    rows, runs = statistics["inference_count"], statistics["execution_count"]
    print(f"The server has embedded {rows} sentences in {runs} runs:")
    for batches in statistics["batch_stats"]:
        print(f"  {batches['compute_infer']['count']:4} of size {batches['batch_size']}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="127.0.0.1:8000")
    parser.add_argument("--repository", type=Path, default=Path(__file__).parent / "models")
    parser.add_argument("--clients", type=int, default=16)
    arguments = parser.parse_args()
    model_folder = arguments.repository / MODEL
    if not model_folder.is_dir():
        parser.error(f"{model_folder} does not exist; run download.py first")

    sentences = tokenize(model_folder)
    with ThreadPoolExecutor(arguments.clients) as threads:
        clients = [
            threads.submit(embed_on_server, arguments.url, sentences)
            for _ in range(arguments.clients)
        ]
    served = np.array([client.result() for client in clients])
    difference = np.abs(served - embed_directly(model_folder, sentences)).max()

    print_neighbours(served[0])
    print(f"\nLargest difference from ONNX Runtime run directly: {difference:.1e}")
    print_batches(arguments.url)
    return 0 if difference <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())

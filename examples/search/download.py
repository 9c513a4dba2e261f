import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download

from examples.export.bert import bert_classifier
from examples.export.command import build_repository

EMBEDDER = "Xenova/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def add_downloads(repository: Path) -> None:
    """Download a MiniLM embedder and a MiniLM reranker, and lay out the search pipeline."""
    embedder = hf_hub_download(EMBEDDER, "onnx/model.onnx")
    shutil.copyfile(embedder, repository / "minilm/1/model.onnx")
    bert_classifier(RERANKER).save(repository / "cross_encoder/1/model.onnx")
    tokenizer = hf_hub_download(RERANKER, "tokenizer.json")  # The two have the same vocabulary.
    shutil.copyfile(tokenizer, repository / "tokenize/1/tokenizer.json")


if __name__ == "__main__":
    build_repository(Path(__file__).parent, add_downloads)

import shutil
from importlib.util import find_spec
from pathlib import Path

from huggingface_hub import hf_hub_download

from examples.export.bert import bert_classifier
from examples.export.command import build_repository, copy_models

EMBEDDER = "Xenova/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def add_downloads(repository: Path) -> None:
    """Download a MiniLM embedder and a MiniLM reranker, and lay out the search pipeline."""
    embedder = hf_hub_download(EMBEDDER, "onnx/model.onnx")
    shutil.copyfile(embedder, repository / "minilm/1/model.onnx")
    bert_classifier(RERANKER).save(repository / "cross_encoder/1/model.onnx")
    tokenizer = hf_hub_download(RERANKER, "tokenizer.json")  # The two have the same vocabulary.
    shutil.copyfile(tokenizer, repository / "tokenize/1/tokenizer.json")
    if find_spec("transformers"):
        copy_models(Path(__file__).with_name("generation"), repository)
    else:
        print("`answer` is left out. To add it, install the extra `llm` and run this again.")


if __name__ == "__main__":
    build_repository(Path(__file__).parent, add_downloads)

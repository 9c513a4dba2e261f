import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download

from examples.export.bert import distilbert_classifier
from examples.export.command import build_repository

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BASE_MODEL = "distilbert/distilbert-base-uncased"  # The same vocabulary, as a tokenizer.json.


def add_downloads(repository: Path) -> None:
    """Download DistilBERT SST-2, export it to ONNX and lay out the sentiment pipeline."""
    graph = distilbert_classifier(CLASSIFIER)
    graph.save(repository / "distilbert/1/model.onnx")
    (repository / "label/1/labels.txt").write_text(graph.labels)
    tokenizer = hf_hub_download(BASE_MODEL, "tokenizer.json")
    shutil.copyfile(tokenizer, repository / "tokenize/1/tokenizer.json")


if __name__ == "__main__":
    build_repository(Path(__file__).parent, add_downloads)

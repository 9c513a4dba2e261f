from pathlib import Path

from examples.export.command import build_repository
from examples.export.resnet import resnet_classifier

CLASSIFIER = "microsoft/resnet-50"


def add_downloads(repository: Path) -> None:
    """Download ResNet-50, export it to ONNX and lay out the image pipeline."""
    graph = resnet_classifier(CLASSIFIER)
    graph.save(repository / "resnet/1/model.onnx")
    (repository / "classify/labels.txt").write_text(graph.labels)


if __name__ == "__main__":
    build_repository(Path(__file__).parent, add_downloads)

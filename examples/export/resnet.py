"""ResNets with bottleneck blocks: ResNet-50 and deeper."""

import numpy as np

from examples.export.graph import Graph, Value


def resnet_classifier(hub_model: str) -> Graph:
    """From normalized `pixels` to `probabilities`."""
    graph = Graph(hub_model)
    x = graph.input("pixels", np.float32, ["batch", 3, 224, 224])
    x = graph.op("Relu", convolve(graph, "resnet.embedder.embedder", x, stride=2))
    x = graph.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, depth in enumerate(graph.config["depths"]):
        for index in range(depth):
            stride = 2 if stage > 0 and index == 0 else 1
            x = bottleneck(graph, f"resnet.encoder.stages.{stage}.layers.{index}", x, stride)
    logits = graph.linear("classifier.1", graph.op("Flatten", graph.op("GlobalAveragePool", x)))
    classes = len(graph.config["id2label"])
    graph.output("probabilities", graph.op("Softmax", logits), ["batch", classes])
    return graph


def bottleneck(graph: Graph, block: str, x: Value, stride: int) -> Value:
    y = graph.op("Relu", convolve(graph, f"{block}.layer.0", x))
    y = graph.op("Relu", convolve(graph, f"{block}.layer.1", y, stride))
    y = convolve(graph, f"{block}.layer.2", y)
    if f"{block}.shortcut.convolution.weight" in graph.weights:
        x = convolve(graph, f"{block}.shortcut", x, stride)
    return graph.op("Relu", graph.op("Add", x, y))


def convolve(graph: Graph, layer: str, x: Value, stride: int = 1) -> Value:
    kernel = graph.weights[f"{layer}.convolution.weight"]
    x = graph.op("Conv", x, kernel, strides=[stride] * 2, pads=[kernel.shape[-1] // 2] * 4)
    norm = graph.parameters(
        f"{layer}.normalization", "weight", "bias", "running_mean", "running_var"
    )
    return graph.op("BatchNormalization", x, *norm)

"""What the examples' download scripts share. Nothing here runs in the server.

The networks are written as ONNX graphs straight from their published weights, which takes seconds
and needs no PyTorch. An ONNX file from any other exporter is served in the same way.
"""

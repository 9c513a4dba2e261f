"""The `tensorflow` backend. Importing it does not import TensorFlow: loading a model does."""

from shoal.workers.backends.tensorflow.backend import TensorFlowBackend

__all__ = ["TensorFlowBackend"]

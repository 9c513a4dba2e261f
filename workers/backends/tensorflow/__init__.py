"""The `tensorflow` backend. TensorFlow is imported, by `library`, only when a model is loaded.

At load, `options` reads the parameters, and `formats` reads the signature of a SavedModel or a
GraphDef without running any of it, which is as far as `shoal check` goes. `session` then restores
the model into a session, and `backend` runs each batch as one step of that session.
"""

from shoal.workers.backends.tensorflow.backend import TensorFlowBackend

__all__ = ["TensorFlowBackend"]

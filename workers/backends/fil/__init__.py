"""The `fil` backend: XGBoost, LightGBM and Treelite models, on the CPU.

It takes the configurations of Triton's FIL (Forest Inference Library) backend, but scores each
model with the library that wrote it. At load, `options` reads the parameters, and `files` finds the
model and tells its format from its content. `forests` opens it behind one interface, and imports
only the library that it needs. For each batch, `backend` turns the forest's scores into classes or
probabilities. A *forest* is any such model: a set of decision trees.
"""

from shoal.workers.backends.fil.backend import FilBackend

__all__ = ["FilBackend"]

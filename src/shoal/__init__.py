"""Shoal, an inference server for Triton model repositories.

The public Python interface is `triton_python_backend_utils`, for writing a model, `shoal.testing`,
for testing one, and `shoal.workers.backends`, for writing a backend. Every other module is
internal.
"""

__version__ = "0.1.0"

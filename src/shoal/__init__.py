"""Shoal, an inference server for Triton model repositories.

The public Python interface is `shoal.workers.backends`, for writing a backend, and
`triton_python_backend_utils`, for writing a model. Every other module is internal.
"""

__version__ = "0.1.0"

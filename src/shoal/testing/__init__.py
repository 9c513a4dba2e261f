"""Runs a model inside a test, on NumPy arrays and without a server."""

from shoal.errors import Code, ShoalError
from shoal.testing.model import Model
from shoal.testing.tensors import Outputs

__all__ = ["Code", "Model", "Outputs", "ShoalError"]

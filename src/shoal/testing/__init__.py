"""Runs a model inside a test, on NumPy arrays and without a server.

`model.Model` loads the model with a worker's own code, inside a `sandbox` that keeps its modules
apart from those of other models in the process. `host` takes the server's place for streams, calls
and metrics.

A request then passes through the same rules as in a server. `tensors` checks it as a frontend does,
`sequences` gives it its sequence's slot and state, and `batches` puts it in the scheduler's own
queue. Each batch runs through `shoal.workers.execution.local_batch`, and `tensors` gives the
outputs the form that a client would see.
"""

from shoal.errors import Code, ShoalError
from shoal.testing.model import Model
from shoal.testing.tensors import Outputs

__all__ = ["Code", "Model", "Outputs", "ShoalError"]

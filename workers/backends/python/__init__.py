"""The `python` backend, which runs the class `TritonPythonModel` of a `model.py`.

At a load, `backend.PythonBackend` has `loading` import the model's file. Before that, `imports`
makes sure that the worker's own packages hide none of the model's modules.

For each batch, the backend wraps the requests in the objects of Triton's API (`pb_utils`), calls
the model's `execute`, and unwraps what it returns. An `async def execute` runs on the thread of
`event_loop`, which is imported only for such a model.
"""

from shoal.workers.backends.python.backend import PythonBackend

__all__ = ["PythonBackend"]

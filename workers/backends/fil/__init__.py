"""The `fil` backend: forests of decision trees. A library is imported when a model needs it."""

from shoal.workers.backends.fil.backend import FilBackend

__all__ = ["FilBackend"]

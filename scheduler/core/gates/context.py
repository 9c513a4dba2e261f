"""What a gate knows of the model that it stands in front of."""

from collections.abc import Callable

from msgspec import Struct

from shoal.config.model import ModelSpec
from shoal.scheduler.core.requests.job import Job
from shoal.scheduler.core.requests.reply_sender import ReplySender


class GateContext(Struct):
    """Describes a worker pool, or an ensemble with one binding of its steps."""

    model: str  # The model's name.
    label: str  # How messages name the model and its version.
    spec: ModelSpec
    sender: ReplySender  # Answers and counts the jobs that a gate ends itself.
    acquire: Callable[[], None]  # Keeps the model taking jobs until `release` is called.
    release: Callable[[], None]
    bind: Callable[[Job], None]  # Fixes a job's routes: see `RouteTables.bind`.

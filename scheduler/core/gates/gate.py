"""What all gates have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from msgspec import Struct

from shoal.config.model import ModelSpec
from shoal.scheduler.core.answers import Answers
from shoal.scheduler.core.job import Entrance, Job
from shoal.scheduler.core.services import Services


class Site(Struct):
    """What a gate stands in front of: a pool, or one binding of an ensemble."""

    model: str
    label: str
    spec: ModelSpec
    answers: Answers
    services: Services
    acquire: Callable[[], None]  # It goes on taking jobs until as many calls of `release`.
    release: Callable[[], None]
    bind: Callable[[Job], None]  # Settles the job's routes: see `RouteTables.bind`.


class Gate(ABC):
    def __init__(self, inner: Entrance, site: Site) -> None:
        self._inner = inner
        self._site = site

    @abstractmethod
    def submit(self, job: Job, alone: bool = False) -> None: ...

    def count_refusal(self) -> None:
        self._inner.count_refusal()

"""Whether one model is ready, asking its own `is_ready` if it has one."""

from collections.abc import Callable
from typing import Final

from shoal.errors import Code, ShoalError
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.commands import CheckReady
from shoal.scheduler.core.pools.pool import instances_of
from shoal.scheduler.core.routing.directory import ModelDirectory
from shoal.scheduler.core.routing.generation import Generation
from shoal.scheduler.core.timers import SECOND_NS, Timers

PROBE_LIMIT_NS: Final = 5 * SECOND_NS


class ReadinessCheck:
    """Calls `finish` once, with why the model is not ready or with None."""

    def __init__(
        self,
        command: CheckReady,
        asker: Generation | None,
        finish: Callable[[Failure | None], None],
        timers: Timers,
        directory: ModelDirectory,
    ) -> None:
        """`asker` is given if a model's code asks."""
        self._name = command.name
        self._timers = timers
        self._finish: Callable[[Failure | None], None] | None = finish
        self._awaited = 1
        try:
            generation = _find(command, asker, directory)
        except ShoalError as error:
            self._heard(error.message)
            return
        if generation.spec.has_ready_hook and not generation.unavailable_reason:
            self._timers.wake_at(self, self._timers.now_ns + PROBE_LIMIT_NS)
            for instance in instances_of([generation]):
                if instance.working:
                    self._awaited += 1
                    instance.ask_is_ready(self._heard)
        self._heard(generation.unavailable_reason)

    def advance(self, now_ns: int) -> None:
        self._heard(f"its is_ready took longer than {PROBE_LIMIT_NS // SECOND_NS} s")

    def _heard(self, reason: str | None) -> None:
        self._awaited -= 1
        if self._finish is not None and (reason or not self._awaited):
            finish, self._finish = self._finish, None
            self._timers.cancel(self)
            message = f"model {self._name!r} is not ready: {reason}"
            finish(Failure(message, Code.UNAVAILABLE) if reason else None)


def _find(command: CheckReady, asker: Generation | None, directory: ModelDirectory) -> Generation:
    """A worker that is loading may be waiting for a model that cannot serve before it does."""
    switch = directory.switch_awaited_by(asker) if asker else None
    if switch and switch.includes(command.name) and (route := switch.route(command.name)):
        return route.choose(command.version, 0).generation
    return directory.find(command.name, command.version)

"""Whether one model is ready, asking its own `is_ready` if it has one."""

from collections.abc import Callable
from typing import Final

from shoal.errors import Code, ShoalError
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.commands import CheckReady
from shoal.scheduler.core.agenda import SECOND_NS
from shoal.scheduler.core.directory import Directory
from shoal.scheduler.core.generation import Generation
from shoal.scheduler.core.services import Services

PROBE_LIMIT_NS: Final = 5 * SECOND_NS


class ReadinessCheck:
    """Calls `finish` once, with why the model is not ready or with None."""

    def __init__(
        self,
        command: CheckReady,
        asker: Generation | None,
        services: Services,
        finish: Callable[[Failure | None], None],
    ) -> None:
        """`asker` is given if a model's code asks."""
        self._name = command.name
        self._agenda = services.agenda
        self._finish: Callable[[Failure | None], None] | None = finish
        self._awaited = 1
        try:
            generation = _find(command, asker, services.directory)
        except ShoalError as error:
            self._heard(error.message)
            return
        if generation.spec.has_ready_hook and not generation.unavailable_reason:
            self._agenda.wake_at(self, self._agenda.now_ns + PROBE_LIMIT_NS)
            for instance in generation.instances:
                if instance.working:
                    self._awaited += 1
                    instance.probes.ask(instance.peer, self._heard)
        self._heard(generation.unavailable_reason)

    def advance(self, now_ns: int) -> None:
        self._heard(f"its is_ready took longer than {PROBE_LIMIT_NS // SECOND_NS} s")

    def _heard(self, objection: str) -> None:
        self._awaited -= 1
        if self._finish is not None and (objection or not self._awaited):
            finish, self._finish = self._finish, None
            self._agenda.cancel(self)
            message = f"model {self._name!r} is not ready: {objection}"
            finish(Failure(message, Code.UNAVAILABLE) if objection else None)


def _find(command: CheckReady, asker: Generation | None, directory: Directory) -> Generation:
    """A worker that is loading may be waiting for a model that cannot serve before it does."""
    switch = asker and directory.models[asker.source.name].switch_awaited_by(asker)
    if switch and command.name in switch.members and (route := switch.route(command.name)):
        return route.choose(command.version, 0).generation
    return directory.find(command.name, command.version)

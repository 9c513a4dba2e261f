"""Answers whether one model is ready, which may take a call to `is_ready` in its Python code."""

from collections.abc import Callable
from typing import Final

from shoal.errors import Code, ShoalError
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.commands import CheckReady
from shoal.scheduler.core.pools.pool import instances_of
from shoal.scheduler.core.routing.directory import ModelDirectory
from shoal.scheduler.core.routing.generation import Generation
from shoal.scheduler.core.timers import SECOND_NS, Timers

PROBE_LIMIT_NS: Final = 5 * SECOND_NS  # An `is_ready` that takes longer counts as "not ready".


class ReadinessCheck:
    """One `CheckReady` command, from its arrival to its answer.

    If the model's code defines `is_ready`, every working instance is asked, and all must agree.
    `finish` is called once: with the first reason why the model is not ready, or with None.
    """

    def __init__(
        self,
        command: CheckReady,
        caller: Generation | None,
        finish: Callable[[Failure | None], None],
        timers: Timers,
        directory: ModelDirectory,
    ) -> None:
        """`caller` is the generation whose code sent the command, if a model sent it."""
        self._name = command.name
        self._timers = timers
        self._finish: Callable[[Failure | None], None] | None = finish
        self._awaited_answers = 1  # The scheduler's own answer, which is counted last below.
        try:
            generation = _find_generation(command, caller, directory)
        except ShoalError as error:
            self._count_answer(error.message)
            return
        if generation.spec.has_ready_hook and not generation.unavailable_reason:
            self._timers.wake_at(self, self._timers.now_ns + PROBE_LIMIT_NS)
            for instance in instances_of([generation]):
                if instance.working:
                    self._awaited_answers += 1
                    instance.ask_is_ready(self._count_answer)
        self._count_answer(generation.unavailable_reason)

    def advance(self, now_ns: int) -> None:
        self._count_answer(f"its is_ready took longer than {PROBE_LIMIT_NS // SECOND_NS} s")

    def _count_answer(self, reason: str | None) -> None:
        """Take one answer: a reason why the model is not ready, or None."""
        self._awaited_answers -= 1
        if self._finish is not None and (reason or not self._awaited_answers):
            finish, self._finish = self._finish, None
            self._timers.cancel(self)
            message = f"model {self._name!r} is not ready: {reason}"
            finish(Failure(message, Code.UNAVAILABLE) if reason else None)


def _find_generation(
    command: CheckReady, caller: Generation | None, directory: ModelDirectory
) -> Generation:
    """Return the generation that the command asks about. Raises `ShoalError` if there is none.

    A model's `initialize` may wait until another model is ready. If both are in one switch, neither
    serves before both have loaded, so such a caller is told about the other's new generation.
    """
    switch = directory.switch_awaited_by(caller) if caller else None
    if switch and switch.includes(command.name):
        route = switch.route(command.name)
        if route is not None:
            return route.choose(command.version, 0).generation
    return directory.find(command.name, command.version)

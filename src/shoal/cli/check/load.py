"""Loads models and measures them, for `shoal check --load`. It prints nothing.

Each model gets a temporary scheduler of its own, so that one model's load cannot affect the next.

A model may call other models while it loads, and its files do not show which. So it is first loaded
alone. If it asks for a model that is not loaded, the attempt is cancelled, that model is loaded in
the same way, and the caller's load starts again.
"""

import time
from collections.abc import Sequence, Set
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from typing import Final

import psutil
from msgspec import Struct

from shoal.cli.check.scheduler_log import SchedulerLog
from shoal.cli.check.static import Findings
from shoal.cli.check.temporary_scheduler import (
    COMMAND_TIMEOUT_S,
    POLL_INTERVAL_S,
    temporary_scheduler,
)
from shoal.cli.control_socket import ask, in_background
from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.ipc.messages.commands import (
    ChangeReply,
    GetIndex,
    GetStatus,
    LoadModel,
    UnloadModel,
)
from shoal.ipc.reports.models import Change, InstanceReport, InstanceState, Outcome

# How long to wait for a worker's stack, which is logged a moment after it crashes or hangs.
_STACK_LIMIT_S: Final = 0.5


class LoadedVersion(Struct):
    """The measurements of one version that loaded."""

    version: int
    load_s: float | None = None  # None for an ensemble, which has no worker.
    memory_bytes: int | None = None  # The proportional set size (PSS). None if it was not measured.
    devices: tuple[str, ...] = ()
    instances: int = 0  # How many instances a server would start. The check starts only one.


class LoadResult(Struct):
    versions: list[LoadedVersion] = []
    error: str | None = None
    log: list[str] = []  # The last lines of the scheduler's log, if there is an error.


class LoadChecker:
    """Loads the models that `check_paths` found, and remembers which of them failed."""

    def __init__(self, server: Settings, found: Sequence[Findings], wait_s: float) -> None:
        self._server = server
        self._wait_s = wait_s
        self._repositories = list(
            dict.fromkeys(_repository_of(one) for one in found if one.in_repository)
        )
        self._failed = {(_repository_of(one), one.name) for one in found if one.errors}

    def load(self, model: Findings) -> LoadResult:
        """Load one model under a new temporary scheduler. A failure is returned, not raised."""
        if not model.name:
            return LoadResult(error="a file cannot be loaded; give --load the model's folder")
        roots = self._repositories if model.in_repository else [_repository_of(model)]
        result = self._load(model, roots, {name for root, name in self._failed if root in roots})
        if result.error is not None:
            self._failed.add((_repository_of(model), model.name))
        return result

    def _load(self, model: Findings, roots: Sequence[str], failed: Set[str]) -> LoadResult:
        for step in model.steps:
            if step in failed:
                return LoadResult(error=f"its step {step!r} does not load")
        with closing(SchedulerLog()) as log:
            try:
                with temporary_scheduler(self._server, roots, log) as settings:
                    result = _ModelLoader(settings, log, failed, self._wait_s).load(model.name)
                    if result.error is not None:
                        return _with_log(result.error, model, log)
                    return result
            except ShoalError as error:
                log.read()
                return LoadResult(error=error.message, log=log.last_lines())


def _repository_of(model: Findings) -> str:
    """The folder that contains the model's folder."""
    folder = model.subject.absolute()
    return str((folder.resolve() if folder.name == ".." else folder).parent)


def _with_log(error: str, model: Findings, log: SchedulerLog) -> LoadResult:
    """Add the log to an error, and the model's file and line if the error does not have them."""
    has_line = ", line " in error
    deadline_s = time.monotonic() + (0 if has_line else _STACK_LIMIT_S)
    log.read()
    while not log.has_stack and time.monotonic() < deadline_s:
        time.sleep(POLL_INTERVAL_S)
        log.read()
    place = None if has_line else log.innermost_line(model.name, model.subject)
    if place:
        error += f" (at {place})"
    return LoadResult(error=error, log=log.last_lines())


class _ModelLoader:
    """Drives one temporary scheduler. Raises `ShoalError` if the scheduler itself fails."""

    def __init__(
        self, settings: Settings, log: SchedulerLog, failed: Set[str], wait_s: float
    ) -> None:
        self._settings = settings
        self._log = log
        self._wait_s = wait_s
        self._failed = set(failed)
        names = {entry.name for entry in ask(settings, GetIndex(), COMMAND_TIMEOUT_S).index}
        # A model leaves this set when its load begins, so a cycle of calls ends.
        self._untried = names - failed

    def load(self, name: str) -> LoadResult:
        """Load a model, after the models that it asks for."""
        self._untried.discard(name)
        while (result := self._attempt(name)) is None:
            self._unload(name)
            for callee in sorted(self._log.missing_callees):
                if callee in self._untried and self.load(callee).error is not None:
                    self._failed.add(callee)
                    self._unload(callee)  # If the load timed out, the callee is still loading.
        if result.error is not None:
            for callee in sorted(self._log.missing_callees & self._failed):
                result.error += f"; it asked for the model {callee!r}, which does not load"
        return result

    def _attempt(self, name: str) -> LoadResult | None:
        """Load a model once. Returns None as soon as it asks for a model not yet tried."""
        self._log.read()
        self._log.clear()
        versions: dict[int, LoadedVersion] = {}
        polled_s = started_s = time.monotonic()
        answer = self._start_load(name)
        while True:
            finished = bool(wait([answer], POLL_INTERVAL_S).done)
            instances, now_s = self._instances(name), time.monotonic()
            for instance in instances:
                _measure(instance, now_s - polled_s, versions)
            polled_s = now_s
            self._log.read()
            if self._log.missing_callees & self._untried:
                return None
            if finished:
                return _load_result(name, answer.result().outcomes, instances, versions)
            if now_s - started_s > self._wait_s:
                return LoadResult(error=f"still loading after {self._wait_s:g} s (--wait-secs)")

    def _start_load(self, name: str) -> Future[ChangeReply]:
        limit_s = min(self._wait_s + COMMAND_TIMEOUT_S, 1e8)  # `_attempt` gives up before this.
        return in_background(lambda: ask(self._settings, LoadModel(name), limit_s))

    def _unload(self, name: str) -> None:
        """Unload a model, and wait until its workers have exited and their memory is free."""
        # Unlike a client's unload, an operator's also cancels a load that is under way.
        unload = UnloadModel(name, dependents=True, by_operator=True)
        ask(self._settings, unload, COMMAND_TIMEOUT_S)
        deadline_s = time.monotonic() + COMMAND_TIMEOUT_S
        while self._instances(name):
            if time.monotonic() > deadline_s:
                raise ShoalError(f"a worker of {name!r} did not exit within {COMMAND_TIMEOUT_S} s")
            time.sleep(POLL_INTERVAL_S)

    def _instances(self, name: str) -> list[InstanceReport]:
        answer = ask(self._settings, GetStatus(), COMMAND_TIMEOUT_S)
        return [instance for instance in answer.instances if instance.model == name]


def _measure(
    instance: InstanceReport, elapsed_s: float, versions: dict[int, LoadedVersion]
) -> None:
    """Add what one poll shows of an instance to its version's measurements.

    The load time is summed over the polls, because the scheduler times only all versions together.
    """
    loaded = versions.setdefault(instance.version, LoadedVersion(instance.version, load_s=0.0))
    loaded.devices = instance.devices
    if instance.state is InstanceState.LOADING:
        loaded.load_s = (loaded.load_s or 0.0) + elapsed_s
    elif instance.state is InstanceState.IDLE and instance.pid and loaded.memory_bytes is None:
        loaded.memory_bytes = _memory_bytes(instance.pid)


def _memory_bytes(pid: int) -> int | None:
    """The PSS of a worker and of all its descendants."""
    try:
        worker = psutil.Process(pid)
        total_bytes: int = worker.memory_full_info().pss
        children = worker.children(recursive=True)
    except psutil.Error:
        return None
    for child in children:
        with suppress(psutil.Error):  # The child has just exited.
            total_bytes += child.memory_full_info().pss
    return total_bytes


def _load_result(
    name: str,
    outcomes: Sequence[Outcome],
    instances: Sequence[InstanceReport],
    versions: dict[int, LoadedVersion],
) -> LoadResult:
    """Interpret a finished load. `outcomes` has the model's, and one for each ensemble step."""
    if reasons := [one.reason for one in outcomes if one.change is Change.FAILED]:
        return LoadResult(error="\n  ".join(reasons))
    for instance in instances:
        if instance.reason:  # The worker died straight after loading, or its GPU is quarantined.
            return LoadResult(error=f"version {instance.version} cannot serve: {instance.reason}")
    (outcome,) = (one for one in outcomes if one.model == name)
    loaded = [versions.get(version, LoadedVersion(version)) for version in outcome.versions]
    for one in loaded:
        one.instances = outcome.instances
    return LoadResult(loaded)

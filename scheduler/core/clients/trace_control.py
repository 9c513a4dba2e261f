"""The server's trace settings, and each model's. They are here so that all frontends agree."""

from collections.abc import Callable
from typing import Final

from msgspec.structs import asdict, replace

from shoal.config.server.trace_flags import OPENTELEMETRY, TRITON
from shoal.config.server.tracing import ONLY_OPENTELEMETRY, TraceRule, Tracing
from shoal.errors import ShoalError
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.commands import SetTracing, TracingReply
from shoal.ipc.reports.traces import TraceRules
from shoal.scheduler.core.catalog import CatalogPublisher
from shoal.scheduler.core.outbox import Outbox
from shoal.scheduler.core.routing.directory import ModelDirectory

_SERVER: Final = ""


class TraceControl:
    """A model follows the server in whatever has not been set for it, but counts by itself."""

    def __init__(
        self, initial: Tracing, outbox: Outbox, directory: ModelDirectory, catalog: CatalogPublisher
    ) -> None:
        self._initial = initial
        self._rules: TraceRules = {_SERVER: self._initial.rule}
        self._own: dict[str, set[str]] = {}  # The names of what has been set for each model.
        self._outbox = outbox
        self._directory = directory
        self._catalog = catalog
        self._publish()

    def answer(self, command: SetTracing, send: Callable[[TracingReply | Failure], None]) -> None:
        try:
            if command.model:
                self._directory.find(command.model, None)
            if command.changes:
                self._change(command.model, command.changes)
        except ShoalError as error:
            send(Failure.of(error))
            return
        answer = TracingReply(self._of(command.model))
        if command.changes:
            self._catalog.when_seen(lambda: send(answer))
        else:
            send(answer)

    def take_one(self, model: str) -> bool:
        """Count a request that a frontend has sampled. False if the count is used up."""
        key = model if model in self._rules else _SERVER
        rule = self._rules[key]
        if rule.count > 0:
            self._rules[key] = replace(rule, count=rule.count - 1)
            if rule.count == 1:
                self._publish()
        return rule.count != 0

    def _of(self, model: str) -> Tracing:
        return replace(self._initial, rule=self._rules.get(model, self._rules[_SERVER]))

    def _change(self, model: str, changes: dict[str, int | None]) -> None:
        """None gives a setting back to the server's, or the server's back to its flag."""
        fallback = asdict(self._rules[_SERVER] if model else self._initial.rule)
        values = {name: fallback[name] if new is None else new for name, new in changes.items()}
        rule = replace(self._of(model).rule, **values)
        self._check(rule)
        self._rules[model] = rule
        if model:
            cleared = {name for name, new in changes.items() if new is None}
            self._own[model] = (self._own.get(model, set()) | changes.keys()) - cleared
            if not self._own[model]:
                del self._own[model], self._rules[model]
        else:
            for other, own in self._own.items():
                followed = {name: new for name, new in values.items() if name not in own}
                self._rules[other] = replace(self._rules[other], **followed)
        if rule.level and self._initial.mode == TRITON:
            self._outbox.warning(f"no request is traced: {ONLY_OPENTELEMETRY}")
        self._publish()

    def _check(self, rule: TraceRule) -> None:
        initial = self._initial
        if rule.level and initial.mode == TRITON and not initial.file:
            raise ShoalError(f"cannot set a trace level: {ONLY_OPENTELEMETRY}")
        if rule.level and not rule.rate and initial.rule.rate:
            raise ShoalError("trace_rate cannot be set to 0 unless trace_level is OFF")

    def _publish(self) -> None:
        if self._initial.mode == OPENTELEMETRY:
            self._catalog.publish_tracing(dict(self._rules))

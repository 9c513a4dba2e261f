"""The server's trace settings and each model's, kept here so that all frontends agree."""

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

_SERVER: Final = ""  # The key of the server's own rule, among those of models.


class TraceControl:
    """Answers Triton's trace API, and publishes the settings in the catalog.

    A model follows the server in every setting that has not been set for it. Once it has any
    setting of its own, it also uses up its own `trace_count`.
    """

    def __init__(
        self, initial: Tracing, outbox: Outbox, directory: ModelDirectory, catalog: CatalogPublisher
    ) -> None:
        self._initial = initial
        self._rules: TraceRules = {_SERVER: self._initial.rule}
        # For each model, the names of the settings that have been set for it.
        self._overridden: dict[str, set[str]] = {}
        self._outbox = outbox
        self._directory = directory
        self._catalog = catalog
        self._publish()

    def answer(self, command: SetTracing, send: Callable[[TracingReply | Failure], None]) -> None:
        """Apply any changes, and send the resulting settings once all frontends have seen them."""
        try:
            if command.model:
                self._directory.find(command.model, None)  # Raises if the model is not served.
            if command.changes:
                self._change(command.model, command.changes)
        except ShoalError as error:
            send(Failure.of(error))
            return
        answer = TracingReply(self._settings_of(command.model))
        if command.changes:
            self._catalog.when_seen(lambda: send(answer))
        else:
            send(answer)

    def count_sampled(self, model: str) -> bool:
        """Count a request that a frontend has sampled. Return False if `trace_count` is used up."""
        key = model if model in self._rules else _SERVER
        rule = self._rules[key]
        if rule.count > 0:
            self._rules[key] = replace(rule, count=rule.count - 1)
            if rule.count == 1:
                self._publish()
        return rule.count != 0

    def _settings_of(self, model: str) -> Tracing:
        return replace(self._initial, rule=self._rules.get(model, self._rules[_SERVER]))

    def _change(self, model: str, changes: dict[str, int | None]) -> None:
        """A value of None resets a model's setting to the server's, or the server's to its flag."""
        fallback = asdict(self._rules[_SERVER] if model else self._initial.rule)
        values = {name: fallback[name] if new is None else new for name, new in changes.items()}
        rule = replace(self._settings_of(model).rule, **values)
        self._check(rule)
        self._rules[model] = rule
        if model:
            cleared = {name for name, new in changes.items() if new is None}
            self._overridden[model] = (
                self._overridden.get(model, set()) | changes.keys()
            ) - cleared
            if not self._overridden[model]:
                del self._overridden[model], self._rules[model]
        else:
            for other, overridden in self._overridden.items():
                followed = {name: new for name, new in values.items() if name not in overridden}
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

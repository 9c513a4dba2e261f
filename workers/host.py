"""The server, as a worker presents it to its backend."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from itertools import count

from shoal.config.errors import ShoalError
from shoal.ipc import messages
from shoal.ipc.messages import Answer, Ask, Command, Probe, Probed
from shoal.ipc.reports import Change
from shoal.workers.backends.interface import Stream
from shoal.workers.calls import Calls
from shoal.workers.failures import as_failure
from shoal.workers.link import Link
from shoal.workers.local_stream import LocalStream
from shoal.workers.outputs import sendable
from shoal.workers.streams import Streams


class WorkerHost:
    """Implements `shoal.workers.backends.Host`."""

    def __init__(self, link: Link, stall_limit_s: float) -> None:
        self.streams = Streams(link, stall_limit_s)
        self.local_streams: dict[int, LocalStream] = {}
        self.is_cancelled = self.streams.is_cancelled
        self.call = Calls(link).call
        self._link = link
        self._ids = count(1)
        self._answers: dict[int, Future[Answer]] = {}
        link.on(Answer, lambda answer: self._answers.pop(answer.id).set_result(answer))

    def stream(self, ticket: int) -> Stream:
        return self.local_streams.get(ticket) or self.streams.stream(ticket)

    def load_model(self, name: str, config_json: str, files: dict[str, bytes]) -> None:
        if files and not config_json:
            raise ShoalError("a load with files needs a config too")
        command = sendable(messages.LoadModel(name, config_json), messages.LoadModel, "the load")
        command.files = {sendable(path, str, "a path"): bytes(data) for path, data in files.items()}
        self._change(command)

    def unload_model(self, name: str, dependents: bool) -> None:
        command = messages.UnloadModel(name, dependents)
        self._change(sendable(command, messages.UnloadModel, "the unload"))

    def is_model_ready(self, name: str, version: int | None) -> bool:
        command = sendable(messages.CheckReady(name, version), messages.CheckReady, "the question")
        return self._ask(command).failure is None

    def answer_probes(self, check: Callable[[], bool]) -> None:
        """The scheduler sends one probe at a time, so a check that hangs costs one thread."""

        def answer() -> None:
            try:
                objection = "" if check() else "its is_ready returned False"
            except Exception as error:
                objection = as_failure(error).message
            self._link.send(Probed(objection))

        self._link.on(Probe, lambda probe: threading.Thread(target=answer, daemon=True).start())
        self._link.listen()

    def _change(self, command: Command) -> None:
        answer = self._ask(command)
        if answer.failure is not None:
            raise answer.failure.as_error()
        for outcome in answer.outcomes:
            if outcome.change is Change.FAILED:
                raise ShoalError(outcome.reason)

    def _ask(self, command: Command) -> Answer:
        """The scheduler answers every command, within the limits on scans and loads."""
        self._link.listen()
        ask = Ask(next(self._ids), command)
        answer: Future[Answer] = Future()
        self._answers[ask.id] = answer
        self._link.send(ask)
        return answer.result()

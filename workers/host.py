"""The server, as a worker presents it to its backend."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from typing import Final, NoReturn

from shoal.errors import Code, ShoalError
from shoal.ipc.channel import ChannelClosedError
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.commands import (
    Answer,
    Ask,
    ChangeReply,
    CheckReady,
    Command,
    FamilyReply,
    LoadModel,
    ReplyT,
    UnloadModel,
)
from shoal.ipc.messages.workers import CallIsReady, DeclareMetric, IsReadyResult, RestartRequested
from shoal.ipc.reports.metrics import Family
from shoal.ipc.reports.models import Change
from shoal.workers.backends.interface import Call, Request, Response, Stream
from shoal.workers.link import Link
from shoal.workers.meters import Meters
from shoal.workers.outputs.writer import sendable
from shoal.workers.process.failures import as_failure
from shoal.workers.streaming.calls import Calls, log_missing_callee
from shoal.workers.streaming.local_stream import LocalStream
from shoal.workers.streaming.streams import Streams

METRICS_INTERVAL_S: Final = 0.25  # For updates that no response carries along.


class WorkerHost:
    """Implements `shoal.workers.backends.Host`."""

    def __init__(self, link: Link, stall_limit_s: float) -> None:
        self.streams = Streams(link, stall_limit_s)
        self.local_streams: dict[int, LocalStream] = {}
        self._calls = Calls(link, self.streams)
        self._pid = os.getpid()
        self.meters = Meters(link, self._declare)
        self._flusher = threading.Thread(target=self._keep_flushing, name="metrics", daemon=True)
        self._link = link
        self._ids = count(1)
        self._answers: dict[int, Future[Answer]] = {}
        link.on(Answer, lambda answer: self._answers.pop(answer.id).set_result(answer))

    def is_cancelled(self, ticket: int) -> bool:
        return os.getpid() == self._pid and self.streams.is_cancelled(ticket)

    def call(
        self, model: str, version: int | None, request: Request, streaming: bool, blocking: bool
    ) -> Call:
        _refuse_fork(self._pid)
        return self._calls.call(model, version, request, streaming, blocking)

    def stream(self, ticket: int) -> Stream:
        _refuse_fork(self._pid)
        stream = self.local_streams.get(ticket) or self.streams.stream(ticket)
        return _MeteredStream(stream, self.meters, self._pid)

    def load_model(self, name: str, config_json: str, files: dict[str, bytes]) -> None:
        if files and not config_json:
            raise ShoalError("a load with files needs a config too")
        command = sendable(LoadModel(name, config_json), LoadModel, "the load")
        command.files = {sendable(path, str, "a path"): bytes(data) for path, data in files.items()}
        self._change(command)

    def unload_model(self, name: str, dependents: bool) -> None:
        command = UnloadModel(name, dependents)
        self._change(sendable(command, UnloadModel, "the unload"))

    def is_model_ready(self, name: str, version: int | None) -> bool:
        _refuse_fork(self._pid)
        command = sendable(CheckReady(name, version), CheckReady, "the question")
        try:
            self._ask(command)
        except ShoalError:
            log_missing_callee(name)
            return False
        return True

    def resign(self, reason: str) -> NoReturn:
        self._link.send(RestartRequested(reason))
        while True:  # The scheduler ends this process, once it has read that.
            time.sleep(60)

    def answer_probes(self, check: Callable[[], bool]) -> None:
        """The scheduler sends one probe at a time, so a check that hangs costs one thread."""

        def answer() -> None:
            try:
                objection = "" if check() else "its is_ready returned False"
            except Exception as error:
                objection = as_failure(error).message
            self._link.send(IsReadyResult(objection))

        self._link.on(
            CallIsReady, lambda probe: threading.Thread(target=answer, daemon=True).start()
        )
        self._link.listen()

    def _change(self, command: Command[ChangeReply]) -> None:
        for outcome in self._ask(command).outcomes:
            if outcome.change is Change.FAILED:
                raise ShoalError(outcome.reason)

    def _declare(self, family: Family) -> Family:
        _refuse_fork(self._pid)
        with self._link.lock:
            if self._flusher.ident is None:
                self._flusher.start()
        answer = self._exchange(
            DeclareMetric(next(self._ids), sendable(family, Family, "the metric"))
        )
        if isinstance(answer.result, Failure):
            raise answer.result.as_error()
        assert isinstance(answer.result, FamilyReply)
        return answer.result.family

    def _keep_flushing(self) -> None:
        with suppress(ChannelClosedError):  # The main thread reports it.
            while True:
                time.sleep(METRICS_INTERVAL_S)
                self.meters.flush()

    def _ask(self, command: Command[ReplyT]) -> ReplyT:
        _refuse_fork(self._pid)
        return command.unwrap(self._exchange(Ask.of(next(self._ids), command)).result)

    def _exchange(self, ask: Ask | DeclareMetric) -> Answer:
        """The scheduler answers every command, within the limits on scans and loads."""
        self._link.listen()
        answer: Future[Answer] = Future()
        self._answers[ask.id] = answer
        self._link.send(ask)
        return answer.result()


def _refuse_fork(pid: int) -> None:
    if os.getpid() != pid:
        raise ShoalError(
            "a process that the model has forked cannot talk to the server; "
            "pass its result to the process that runs execute",
            Code.INTERNAL,
        )


class _MeteredStream:
    """Sends the updates to metrics ahead of each response, so that a scrape after it sees them."""

    def __init__(self, stream: Stream, meters: Meters, pid: int) -> None:
        self._pid = pid
        self._stream = stream
        self._meters = meters

    @property
    def cancelled(self) -> bool:
        return self._stream.cancelled

    def send(
        self, result: Response | ShoalError | None, final: bool, may_wait: bool = True
    ) -> None:
        _refuse_fork(self._pid)
        self._meters.flush()
        self._stream.send(result, final, may_wait)

    def abandon(self) -> None:
        self._stream.abandon()

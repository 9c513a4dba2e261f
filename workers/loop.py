"""A worker's life: load one model, run its batches, finalize."""

import gc
import logging
import os
import socket
import sys

from shoal.config.logs import start_logging
from shoal.config.settings import Settings
from shoal.ipc.arena import Arena
from shoal.ipc.channel import ChannelClosedError
from shoal.ipc.memory_socket import accept_channel
from shoal.ipc.messages import Forget, Frame, Load, Loaded, LoadFailed, Message, Run, Stop, Trim
from shoal.ipc.segments import SharedMemory
from shoal.workers.executor import Executor
from shoal.workers.failures import explain_load_failure
from shoal.workers.loading import load_model

logger = logging.getLogger(__name__)


def run_worker(settings: Settings, sock: socket.socket) -> int:
    """Returns the exit status."""
    start_logging(settings, sys.argv.pop())  # A model that parses arguments must find none.
    try:
        return _Worker(settings, sock).run()
    except ChannelClosedError as error:
        logger.error("lost the scheduler: %s", error)
    except SystemExit as request:
        logger.error("the model called sys.exit(%r)", request.code)
        return request.code if isinstance(request.code, int) else 1
    except BaseException:
        logger.exception("the worker failed")
    return 1


class _Worker:
    def __init__(self, settings: Settings, sock: socket.socket) -> None:
        self._settings = settings
        self._memory = SharedMemory(sock)
        self._arena = Arena(self._memory)
        self._channel = accept_channel(sock)
        self._executor: Executor | None = None
        os.register_at_fork(after_in_child=self._disown)

    def run(self) -> int:
        free = self._arena.free
        while True:
            for frame in self._channel.receive() or ():
                for block in frame.released:
                    free(block)
                for message in frame.messages:
                    if isinstance(message, Run):
                        assert self._executor is not None
                        self._channel.send(Frame([self._executor.run(message.requests)], []))
                    elif isinstance(message, Trim):
                        self._arena.trim(message.urgent)
                    elif isinstance(message, Forget):
                        self._memory.forget(message.segment)
                    elif isinstance(message, Load):
                        self._load(message)
                    elif isinstance(message, Stop):
                        assert self._executor is not None
                        self._executor.finalize()
                        return 0

    def _load(self, load: Load) -> None:
        try:
            backend, spec = load_model(load, self._settings)
        except Exception as error:
            self._send(LoadFailed(explain_load_failure(error, load.source)))
            return  # The scheduler ends this process.
        strict = self._settings.strict_outputs
        self._executor = Executor(
            backend, spec, load.version, self._memory, self._arena, strict, self._send
        )
        gc.freeze()  # The model's modules are here to stay, and need not be traversed again.
        self._send(Loaded(spec))

    def _disown(self) -> None:
        """A model's fork that returns from `execute` must not answer, or write to the arena."""
        self._channel.close()
        self._memory.close()
        self._arena.disown()

    def _send(self, message: Message) -> None:
        self._channel.send(Frame([message], []))

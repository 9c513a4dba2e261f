"""A worker's life: load one model, run its batches, finalize."""

import gc
import logging
import socket
import sys
from functools import partial

import msgspec

from shoal.config.server.settings import Settings
from shoal.ipc.channel import ChannelClosedError
from shoal.ipc.messages.batches import RunBatch
from shoal.ipc.messages.workers import Loaded, LoadFailed, LoadInstance, LoggingChanged, StopWorker
from shoal.linux.heap import reuse_large_buffers
from shoal.log.flood_limits import report_left_out
from shoal.log.logs import change_logging, set_subject
from shoal.log.records import Subject
from shoal.workers.execution.adapter import Adapter
from shoal.workers.execution.executor import Executor
from shoal.workers.execution.warmup import warm_up
from shoal.workers.host import WorkerHost
from shoal.workers.link import Link
from shoal.workers.loading import load_model
from shoal.workers.outputs.writer import OutputWriter
from shoal.workers.process.exhaustion import ExhaustionCheck
from shoal.workers.process.failures import explain_load_failure
from shoal.workers.process.fatal_errors import watch_for_exhaustion
from shoal.workers.process.outside_paths import redirect_outside_paths
from shoal.workers.process.release_files import changed_file_reason, copy_before_writing
from shoal.workers.streaming.origin import pass_origin_to_threads

logger = logging.getLogger(__name__)


def run_worker(settings: Settings, sock: socket.socket) -> int:
    """Returns the exit status."""
    sys.argv.pop()  # A model that parses arguments must find none.
    reuse_large_buffers()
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
        self._link = Link(sock)
        self._link.on(LoggingChanged, lambda message: change_logging(message.change))
        self._executor: Executor | None = None

    def run(self) -> int:
        while True:
            for order in self._link.orders():
                if isinstance(order, RunBatch):
                    assert self._executor is not None
                    self._executor.run(order.requests)
                elif isinstance(order, LoadInstance):
                    self._load(order)
                elif isinstance(order, StopWorker):
                    assert self._executor is not None
                    self._executor.finalize()
                    return 0
                elif callable(order):
                    order()

    def _load(self, load: LoadInstance) -> None:
        link, settings = self._link, self._settings
        host = WorkerHost(link, settings.http_read_timeout_secs)

        def subject() -> Subject:
            ids = tuple(one.details.id if one.details else "" for one in host.streams.batch)
            return Subject(load.source.name, load.version, load.instance.name, ids)

        set_subject(subject)
        if pinned := load.source.files.pinned:
            if reason := changed_file_reason(pinned):
                link.send(LoadFailed(reason))
                return
            link.reason_to_resign = partial(changed_file_reason, pinned)  # Covers `Loaded` too.
        copy_before_writing(load.source)
        redirect_outside_paths(load.source.files.above)
        try:
            backend, spec = load_model(load, settings, host)
            adapter = Adapter(spec, backend.context.directory)
            warm_up(backend, spec, adapter, host.local_streams)
        except Exception as error:
            report_left_out()
            link.send(LoadFailed(explain_load_failure(error, load.source)))
            return  # The scheduler ends this process.
        if spec.decoupled:
            pass_origin_to_threads()
        writer = OutputWriter(spec, load.version, link, settings.strict_outputs)
        self._executor = Executor(backend, spec, adapter, writer, host.streams)
        if check := backend.readiness_check():
            host.answer_probes(check)
            spec = msgspec.structs.replace(spec, has_ready_hook=True)
        spec = msgspec.structs.replace(spec, repeatable=backend.repeatable)
        gc.freeze()  # The model's modules are here to stay, and need not be traversed again.
        on_gpu = bool(load.instance.devices)
        watch_for_exhaustion(ExhaustionCheck(lambda: link.batches_ended, on_gpu))
        link.send(Loaded(spec))

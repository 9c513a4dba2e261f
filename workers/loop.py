"""A worker's life: load one model, run its batches, finalize."""

import gc
import logging
import socket
import sys
from functools import partial

import msgspec

from shoal.config.flood_limits import report_left_out
from shoal.config.log_records import Subject
from shoal.config.logs import change_logging, set_subject
from shoal.config.settings import Settings
from shoal.ipc.channel import ChannelClosedError
from shoal.ipc.heap import reuse_large_buffers
from shoal.ipc.messages import Load, Loaded, LoadFailed, LoggingChanged, Run, Stop
from shoal.workers.adapter import Adapter
from shoal.workers.executor import Executor
from shoal.workers.exhaustion import ExhaustionCheck
from shoal.workers.failures import explain_load_failure
from shoal.workers.host import WorkerHost
from shoal.workers.link import Link
from shoal.workers.loading import load_model
from shoal.workers.origin import pass_origin_to_threads
from shoal.workers.outputs import OutputWriter
from shoal.workers.outside_paths import redirect_outside_paths
from shoal.workers.poison import watch_for_exhaustion
from shoal.workers.release_files import changed_file_reason, copy_before_writing
from shoal.workers.warmup import warm_up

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
                if isinstance(order, Run):
                    assert self._executor is not None
                    self._executor.run(order.requests)
                elif isinstance(order, Load):
                    self._load(order)
                elif isinstance(order, Stop):
                    assert self._executor is not None
                    self._executor.finalize()
                    return 0
                elif callable(order):
                    order()

    def _load(self, load: Load) -> None:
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

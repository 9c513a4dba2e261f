"""Runs Gunicorn, which forks the frontends and replaces any that die or hang."""

import importlib
import logging
import math
import signal
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gunicorn.app.base import BaseApplication
from gunicorn.glogging import Logger

from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.frontend.http.app import Application
from shoal.frontend.http.worker.connection_counts import ConnectionCounts
from shoal.frontend.http.worker.worker import FrontendWorker
from shoal.frontend.process.arbiter import FrontendArbiter
from shoal.frontend.security.credentials import load_credentials
from shoal.frontend.sockets.handover import Handover
from shoal.log.flood_limits import limit_floods
from shoal.log.logs import start_logging

logger = logging.getLogger(__name__)


def run_frontends(
    settings: Settings,
    listeners: Mapping[str, int],
    heartbeat: Callable[[], None],
    handover: Handover | None = None,
    scheduler_pid: int | None = None,
) -> None:
    """Serve on these descriptors until signalled, then exit the process.

    The arbiter calls `heartbeat` about once a second. `scheduler_pid` is the only scheduler that
    the frontends may connect to, if they belong to one.
    """
    start_logging(settings, "frontend")
    limit_floods()
    gunicorn = _GunicornApplication(settings, listeners.values(), handover, scheduler_pid)
    if settings.allow_grpc:  # Imported before the fork, so that the frontends share its memory.
        importlib.import_module("shoal.frontend.grpc.server")
    FrontendArbiter(gunicorn, heartbeat, handover).run()


class _GunicornLogger(Logger):  # type: ignore[misc]
    def setup(self, cfg: Any) -> None:
        """Leave the handlers as `start_logging` made them."""


class _GunicornApplication(BaseApplication):  # type: ignore[misc]
    """Gunicorn's configuration and hooks. `load` runs in each frontend, after the fork."""

    def __init__(
        self,
        settings: Settings,
        listeners: Iterable[int],
        handover: Handover | None,
        scheduler_pid: int | None,
    ) -> None:
        self.handover = handover  # Set only under systemd.
        self._scheduler_pid = scheduler_pid
        self._settings = settings
        self._credentials = load_credentials(settings)
        self._binds = [f"fd://{descriptor}" for descriptor in listeners]
        self._http_counts = ConnectionCounts(settings.frontend_count())
        self._grpc_counts = ConnectionCounts(settings.frontend_count())
        super().__init__()

    def load_config(self) -> None:
        settings = self._settings
        options = {
            "bind": self._binds,
            "workers": settings.frontend_count(),
            "worker_class": FrontendWorker,
            "graceful_timeout": math.ceil(settings.exit_timeout_secs),
            "logger_class": _GunicornLogger,
            "control_socket_disable": True,
            "pre_fork": self._before_fork,
            "child_exit": _vacate_slots,
            "post_worker_init": self._prepare_frontend,
            "worker_exit": _close_application,
        }
        for name, value in options.items():
            self.cfg.set(name, value)

    def load(self) -> Application:
        return Application(self._settings, self._credentials, self._scheduler_pid)

    def _before_fork(self, arbiter: Any, worker: Any) -> None:
        others = arbiter.WORKERS.values()
        worker.http_slot = self._http_counts.free_slot([other.http_slot for other in others])
        worker.grpc_slot = self._grpc_counts.free_slot([other.grpc_slot for other in others])
        self._renew_credentials()

    def _prepare_frontend(self, worker: Any) -> None:
        # A terminal sends Ctrl-C to the whole process group, but only the arbiter should act on it.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if self.handover:
            self.handover.frontend_started()

    def _renew_credentials(self) -> None:
        """Read the certificates and secrets again, for the frontend that is about to start.

        If the files are in the middle of being replaced, it starts with the previous ones.
        """
        try:
            self._credentials = load_credentials(self._settings)
        except ShoalError as error:
            logger.error("%s; keeping the certificates and secrets read before", error.message)


def _vacate_slots(arbiter: Any, worker: Any) -> None:
    worker.http_slot.vacate()
    worker.grpc_slot.vacate()


def _close_application(arbiter: Any, worker: Any) -> None:
    """Gunicorn may also call this hook in the arbiter, where the worker has no application."""
    if application := getattr(worker, "wsgi", None):
        application.close()

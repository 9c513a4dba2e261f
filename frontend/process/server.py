"""Runs Gunicorn, which forks the frontends and replaces any that die or hang."""

import asyncio
import importlib
import logging
import math
import os
import signal
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final

from gunicorn.app.base import BaseApplication
from gunicorn.glogging import Logger

from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.frontend.http.app import Application, streams_reply
from shoal.frontend.http.logged_app import LoggedApplication
from shoal.frontend.http.worker.tally import Tally
from shoal.frontend.http.worker.worker import TunedWorker
from shoal.frontend.inference.uploads import MAX_HEAD_BYTES, MAX_HEADERS
from shoal.frontend.process.arbiter import WatchfulArbiter
from shoal.frontend.security.credentials import load_credentials
from shoal.frontend.sockets import grpc_port
from shoal.frontend.sockets.handover import Handover
from shoal.log.flood_limits import limit_floods
from shoal.log.logs import start_logging

logger = logging.getLogger(__name__)

_QUIET_S: Final = 0.25


def run_frontends(
    settings: Settings,
    listeners: Mapping[str, int],
    heartbeat: Callable[[], None],
    handover: Handover | None = None,
    scheduler: int | None = None,
) -> None:
    """Serve on these descriptors until signalled, then exit the process.

    The arbiter calls `heartbeat` about once a second. `scheduler` is the pid of the only scheduler
    that the frontends may use, if they belong to one.
    """
    start_logging(settings, "frontend")
    limit_floods()
    accepting = dict(listeners)
    held = [accepting.pop(name) for name in (grpc_port.PORT, grpc_port.CLAIM) if name in listeners]
    gunicorn = _Gunicorn(settings, accepting.values())
    gunicorn.held = held
    if settings.allow_grpc:
        _import_grpc()
    gunicorn.handover = handover
    gunicorn.scheduler = scheduler
    WatchfulArbiter(gunicorn, heartbeat).run()


def _import_grpc() -> None:
    """Once for all frontends. It starts no thread until it is used, which is after the fork."""
    # Its core writes plain lines to stderr, as often as any client cares to fail a handshake.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    importlib.import_module("shoal.frontend.grpc.server")


class _Logger(Logger):  # type: ignore[misc]
    def setup(self, cfg: Any) -> None:
        """Leave the handlers as `start_logging` made them."""


class _Gunicorn(BaseApplication):  # type: ignore[misc]
    handover: Handover | None = None  # Under systemd.
    scheduler: int | None = None
    held: list[int]  # The sockets that reserve the gRPC port.

    def __init__(self, settings: Settings, listeners: Iterable[int]) -> None:
        self._settings = settings
        self._credentials = load_credentials(settings)
        self._binds = [f"fd://{descriptor}" for descriptor in listeners]
        self._tally = Tally(settings.frontend_count())
        super().__init__()

    def load_config(self) -> None:
        settings = self._settings
        options = {
            "bind": self._binds,
            "workers": settings.frontend_count(),
            "worker_class": TunedWorker,
            "graceful_timeout": math.ceil(settings.exit_timeout_secs),
            "logger_class": _Logger,
            "control_socket_disable": True,
            "pre_fork": self._before_fork,
            "child_exit": lambda arbiter, worker: worker.seat.vacate(),
            "post_worker_init": _prepare_worker,
            "worker_exit": _close_application,
        }
        if self._uses_built_in_worker():
            options |= {
                "worker_class": "shoal.frontend.http.built_in_worker.BuiltInWorker",
                "asgi_lifespan": "on",
                "keepalive": math.ceil(settings.http_keep_alive_secs),
                "header_map": "dangerous",  # Underscores in names confuse only WSGI.
                # Looser than the application's own limits, whose errors are JSON.
                "limit_request_line": 8190,
                "limit_request_fields": 2 * MAX_HEADERS,
                "limit_request_field_size": 4 * MAX_HEAD_BYTES,
                "pre_request": _close_after_old_stream,
            }
        for name, value in options.items():
            self.cfg.set(name, value)

    def load(self) -> Application:
        settings = self._settings
        logged = settings.access_log and self._uses_built_in_worker()  # Ours logs by itself.
        application = (LoggedApplication if logged else Application)(settings, self._credentials)
        application.link.required_pid = self.scheduler
        return application

    def release_grpc_port(self) -> None:
        while self.held:
            os.close(self.held.pop())

    def _uses_built_in_worker(self) -> bool:
        """It does not run without a socket to accept from, as when there is only gRPC."""
        return self._settings.http_worker == "asgi" and bool(self._binds)

    def _before_fork(self, arbiter: Any, worker: Any) -> None:
        worker.seat = self._tally.seat([other.seat for other in arbiter.WORKERS.values()])
        self._renew_credentials()

    def _renew_credentials(self) -> None:
        """A frontend that has to start half-way through a renewal must not end the service."""
        try:
            self._credentials = load_credentials(self._settings)
        except ShoalError as error:
            logger.error("%s; keeping the certificates and secrets read before", error.message)


def _prepare_worker(worker: Any) -> None:
    # A terminal sends Ctrl-C to the whole group, but what it means is for the arbiter to say.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    worker.app.release_grpc_port()  # Only this copy: the arbiter has its own.
    if handover := worker.app.handover:
        handover.frontend_started(adopts=isinstance(worker, TunedWorker))
    if not isinstance(worker, TunedWorker):
        _quit_when_quiet(worker)


def _close_application(arbiter: Any, worker: Any) -> None:
    """Gunicorn may call this in the arbiter too, where the worker has no application."""
    if application := getattr(worker, "wsgi", None) or getattr(worker, "asgi", None):
        application.inference.close()


def _close_after_old_stream(worker: Any, request: Any) -> None:
    """HTTP/1.0 has no chunks, but the built-in worker would keep the connection if asked to."""
    if request.version < (1, 1) and streams_reply(request.path):
        request.must_close = True


def _quit_when_quiet(worker: Any) -> None:
    """Once stopping, the built-in worker would wait out every idle keep-alive connection."""

    async def watch() -> None:
        quiet_checks = 0
        while quiet_checks < 2:
            await asyncio.sleep(_QUIET_S)
            if not worker.alive:
                worker.notify()  # Its own heartbeat ends when it begins to stop.
            grpc = worker.asgi.grpc
            busy = worker.alive or (grpc and not grpc.stop().done()) or worker.asgi.active
            quiet_checks = 0 if busy else quiet_checks + 1
        os.kill(os.getpid(), signal.SIGQUIT)

    worker.quiet_watch = worker.loop.create_task(watch())

"""`shoal serve`, and its two halves, `shoal scheduler` and `shoal frontend`."""

import logging
import os
import resource
import socket
import sys
from collections.abc import Sequence
from functools import partial
from typing import Final, NoReturn

import msgspec

from shoal.cli.report import print_startup
from shoal.config.server.flag_help import help_text
from shoal.config.server.flags import read_settings
from shoal.config.server.restrictions import SECRET_VARIABLES
from shoal.config.server.settings import Settings
from shoal.config.server.tracing import require_exporter
from shoal.errors import ShoalError
from shoal.frontend.sockets import grpc_port
from shoal.frontend.sockets.handover import Handover
from shoal.frontend.sockets.listeners import bind_listeners, url_of
from shoal.ipc.runtime import runtime_folder
from shoal.linux.systemd import take_notifier, take_sockets
from shoal.log.flood_limits import limit_floods
from shoal.log.logs import start_logging
from shoal.scheduler.shell.home import FolderInUseError
from shoal.scheduler.shell.shell import run_scheduler

logger = logging.getLogger(__name__)

_DESCRIPTORS: Final = 65536


def serve(argv: Sequence[str]) -> NoReturn:
    settings = _prepare("serve", argv)
    _require_repository(settings)
    listeners, settings = bind_listeners(settings, take_sockets())
    try:
        _schedule(settings, listeners)
    except FolderInUseError:
        if settings.runtime_dir:
            raise
    # Another server has this port number, on another address or by --reuse-http-port.
    folder = f"{runtime_folder(settings)}-{os.getpid()}"
    logger.info("to reach this server, give `shoal reload` --runtime-dir=%s", folder)
    _schedule(msgspec.structs.replace(settings, runtime_dir=folder), listeners)


def scheduler(argv: Sequence[str]) -> NoReturn:
    settings = _prepare("scheduler", argv)
    _require_repository(settings)
    for passed in take_sockets():
        logger.warning("a socket from systemd is for `shoal frontend`; nothing answers on it here")
        passed.sock.close()
    _schedule(settings, {})


def frontend(argv: Sequence[str]) -> int:
    from shoal.frontend.process.server import (
        run_frontends,  # The scheduler has no use for these imports.
    )
    from shoal.frontend.process.supervisor import Supervisor

    settings = _prepare("frontend", argv)
    passed = take_sockets()
    listeners, settings = bind_listeners(_pin_folder(settings), passed)
    if not listeners:
        raise ShoalError("HTTP, gRPC and metrics are all off: there is nothing to serve")
    print_startup([], True, addresses=_addresses(listeners, settings))
    notifier = take_notifier()
    accepting = [sock for name, sock in listeners.items() if not name.startswith(grpc_port.PORT)]
    handover = Handover(settings, notifier, passed, accepting) if notifier else None

    def feed_watchdog() -> None:
        if notifier and notifier.watchdog_s:
            notifier.send("WATCHDOG=1")

    heartbeat = feed_watchdog if notifier else Supervisor(listeners.values()).fork_arbiter()
    descriptors = {name: sock.detach() for name, sock in listeners.items()}
    run_frontends(settings, descriptors, heartbeat, handover)
    return 0


def _prepare(command: str, argv: Sequence[str]) -> Settings:
    if "-h" in argv or "--help" in argv:
        print(f"usage: shoal {command} [FLAGS]\n\n{help_text()}")
        sys.exit(0)
    settings, notices = read_settings(argv, os.environ)
    start_logging(settings, "frontend" if command == "frontend" else "scheduler")
    limit_floods()
    require_exporter(settings)
    for variable in SECRET_VARIABLES:  # Workers would inherit them.
        os.environ.pop(variable, None)
    restricted = settings.http_restricted_api or settings.grpc_restricted_protocol
    if command != "scheduler" and (restricted or settings.uses_tls() or settings.grpc_uses_tls()):
        from shoal.frontend.security.credentials import load_credentials  # It imports OpenSSL.

        load_credentials(settings)  # A bad file stops the start, before any model is loaded.
    for notice in notices:
        logger.info("%s", notice)
    raise_descriptor_limit()
    return settings


def raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _DESCRIPTORS)), hard))


def _require_repository(settings: Settings) -> None:
    if not settings.model_repository:
        raise ShoalError("give --model-repository=DIR; `shoal init DIR` writes one to start from")
    for root in settings.model_repository:
        if not os.path.isdir(root):  # noqa: PTH112 - `Path.is_dir` raises for some causes.
            raise ShoalError(f"the model repository {root} is not a folder")


def _pin_folder(settings: Settings) -> Settings:
    """Name the folder after the port as it was given, for the other half cannot know a real one."""
    return msgspec.structs.replace(settings, runtime_dir=str(runtime_folder(settings)))


def _schedule(settings: Settings, listeners: dict[str, socket.socket]) -> NoReturn:
    announce = partial(print_startup, addresses=_addresses(listeners, settings))
    status = run_scheduler(settings, listeners, announce)
    # A scan may be under way. It cannot be joined, for a disk can hang, and Python's teardown
    # crashes on a thread that is half-way through an import. All output is already flushed.
    os._exit(status)


def _addresses(listeners: dict[str, socket.socket], settings: Settings) -> dict[str, str]:
    paths = {"http": "", "metrics": "/metrics"}
    urls = {}
    for name, sock in listeners.items():
        service = name.split()[0]
        if service not in paths:
            continue
        url = url_of(sock) + paths[service]
        secure = service == "http" and settings.uses_tls()
        urls[name] = url.replace("http:", "https:", 1) if secure else url
    if grpc_port.PORT in listeners:  # As a gRPC client wants it, without a scheme.
        address = grpc_port.endpoint(*listeners[grpc_port.PORT].getsockname()[:2])
        urls[grpc_port.PORT] = address
    return dict(sorted(urls.items(), key=lambda item: item[0].startswith("metrics")))

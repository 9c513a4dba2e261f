"""`shoal serve`, and its two halves, `shoal scheduler` and `shoal frontend`.

Under `serve`, this process binds the ports and becomes the scheduler, which starts Gunicorn and its
frontends as a child. The other two commands each run one half, so that either can restart alone.
"""

import argparse
import logging
import os
import resource
import socket
from collections.abc import Sequence
from functools import partial
from typing import Final, NoReturn

import msgspec

from shoal.cli.output import print_startup
from shoal.config.server.flag_help import help_text
from shoal.config.server.flags import read_settings
from shoal.config.server.restrictions import SECRET_VARIABLES
from shoal.config.server.settings import Settings
from shoal.config.server.tracing import require_exporter
from shoal.errors import ShoalError
from shoal.frontend.sockets.handover import Handover
from shoal.frontend.sockets.listeners import bind_listeners, endpoint_of
from shoal.ipc.runtime import runtime_folder
from shoal.linux.systemd import take_notifier, take_sockets
from shoal.log.flood_limits import limit_floods
from shoal.log.logs import start_logging
from shoal.scheduler.shell.runtime_folder import FolderInUseError
from shoal.scheduler.shell.shell import run_scheduler

logger = logging.getLogger(__name__)

_WANTED_DESCRIPTORS: Final = 65536


def serve(parser: argparse.ArgumentParser, argv: Sequence[str]) -> NoReturn:
    settings = _prepare("serve", parser, argv)
    _require_repository(settings)
    listeners, settings = bind_listeners(settings, take_sockets())
    try:
        _run_scheduler_and_exit(settings, listeners)
    except FolderInUseError:
        if settings.runtime_dir:
            raise
    # The default runtime folder is named after the HTTP port, and another server has the same port,
    # on another address or through --reuse-http-port. So use a folder of our own.
    folder = f"{runtime_folder(settings)}-{os.getpid()}"
    logger.info("to reach this server, give `shoal reload` --runtime-dir=%s", folder)
    _run_scheduler_and_exit(msgspec.structs.replace(settings, runtime_dir=folder), listeners)


def scheduler(parser: argparse.ArgumentParser, argv: Sequence[str]) -> NoReturn:
    settings = _prepare("scheduler", parser, argv)
    _require_repository(settings)
    for passed in take_sockets():
        logger.warning("a socket from systemd is for `shoal frontend`; nothing answers on it here")
        passed.sock.close()
    _run_scheduler_and_exit(settings, {})


def frontend(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    # Imported here, so that the scheduler's process does not load the frontend.
    from shoal.frontend.process.server import run_frontends
    from shoal.frontend.process.supervisor import Supervisor

    settings = _prepare("frontend", parser, argv)
    passed = take_sockets()
    listeners, settings = bind_listeners(_with_fixed_runtime_folder(settings), passed)
    if not listeners:
        raise ShoalError("HTTP, gRPC and metrics are all off: there is nothing to serve")
    print_startup([], True, addresses=_addresses(listeners, settings))
    notifier = take_notifier()
    speaking_http = [sock for name, sock in listeners.items() if not name.startswith("grpc")]
    handover = Handover(settings, notifier, passed, speaking_http) if notifier else None

    def feed_watchdog() -> None:
        if notifier and notifier.watchdog_s:
            notifier.send("WATCHDOG=1")

    heartbeat = feed_watchdog if notifier else Supervisor(listeners.values()).fork_arbiter()
    descriptors = {name: sock.detach() for name, sock in listeners.items()}
    run_frontends(settings, descriptors, heartbeat, handover)
    return 0


def _prepare(command: str, parser: argparse.ArgumentParser, argv: Sequence[str]) -> Settings:
    """Read the settings and set up this process: its logging, environment and limits."""
    # argparse never sees these flags. It does not follow Triton's syntax, and its errors quote
    # whole arguments, which may hold secrets.
    if "-h" in argv or "--help" in argv:
        print(f"usage: {parser.prog} [FLAGS]\n\n{help_text()}")
        parser.exit()
    settings, notices = read_settings(argv, os.environ)
    start_logging(settings, "frontend" if command == "frontend" else "scheduler")
    limit_floods()
    require_exporter(settings)
    for variable in SECRET_VARIABLES:  # Workers must not inherit the secrets.
        os.environ.pop(variable, None)
    restricted = settings.http_restricted_api or settings.grpc_restricted_protocol
    if command != "scheduler" and (restricted or settings.uses_tls() or settings.grpc_uses_tls()):
        # Imported here, because it loads OpenSSL.
        from shoal.frontend.security.credentials import load_credentials

        load_credentials(settings)  # Only a check, so that a bad file fails before any model loads.
    for notice in notices:
        logger.info("%s", notice)
    raise_descriptor_limit()
    return settings


def raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _WANTED_DESCRIPTORS)), hard))


def _require_repository(settings: Settings) -> None:
    if not settings.model_repository:
        raise ShoalError("give --model-repository=DIR; `shoal init DIR` writes one to start from")
    for root in settings.model_repository:
        if not os.path.isdir(root):  # noqa: PTH112 - `Path.is_dir` raises for some causes.
            raise ShoalError(f"the model repository {root} is not a folder")


def _with_fixed_runtime_folder(settings: Settings) -> Settings:
    """Choose the runtime folder before the ports are bound.

    The default folder is named after the HTTP port. With port 0, binding changes that setting, and
    `shoal scheduler` cannot know the new number.
    """
    return msgspec.structs.replace(settings, runtime_dir=str(runtime_folder(settings)))


def _run_scheduler_and_exit(settings: Settings, listeners: dict[str, socket.socket]) -> NoReturn:
    announce = partial(print_startup, addresses=_addresses(listeners, settings))
    status = run_scheduler(settings, listeners, announce)
    # Exit without Python's teardown. A thread may be scanning the repository: joining it could hang
    # on a dead disk, and the teardown crashes on a thread that is in the middle of an import. All
    # output is already flushed.
    os._exit(status)


def _addresses(listeners: dict[str, socket.socket], settings: Settings) -> dict[str, str]:
    """The addresses to print at start-up, by the name of their listener."""
    forms = {
        "http": "https://{}" if settings.uses_tls() else "http://{}",
        "grpc": "{}",  # gRPC clients take an address without a scheme.
        "metrics": "http://{}/metrics",
    }
    return {
        name.replace("grpc", "gRPC"): forms[name.split()[0]].format(endpoint_of(sock))
        for name, sock in listeners.items()
    }

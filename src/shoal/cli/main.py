"""Picks the subcommand. Each is imported only when it runs, so that none pays for another."""

import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import Final

import shoal
from shoal.errors import ShoalError, closest

_COMMANDS: Final = {  # name: (module:function, summary)
    "serve": ("serve:serve", "Serve a model repository"),
    "init": ("init:run", "Write a starter repository"),
    "check": ("check:run", "Check a config.pbtxt or a repository; with --load, load each model"),
    "status": ("status:run", "Show whether a running server is ready, and each model's state"),
    "top": ("top:run", "Watch a running server's models and instances"),
    "reload": ("operate:reload", "Rescan a running server's repository, and wait for the outcome"),
    "load": ("operate:load", "Load models into a running server that is in explicit mode"),
    "unload": ("operate:unload", "Unload models from it"),
    "history": ("history:run", "List the releases that a model has served"),
    "rollback": ("operate:rollback", "Return a model to its previous release"),
    "rollout": ("rollout:run", "Move a model's requests to a new release, step by step"),
    "drain": ("operate:drain", "Make a running server report that it is not ready"),
    "undrain": ("operate:undrain", "Undo `shoal drain`"),
    "gpus": ("gpus:run", "List the GPUs and MIG slices, or end the quarantine of one"),
    "systemd": ("systemd:run", "`shoal systemd install` writes the systemd units"),
    "scheduler": ("serve:scheduler", "Run only the scheduler and its workers"),
    "frontend": ("serve:frontend", "Run only the HTTP and gRPC frontends"),
}


def main(argv: Sequence[str] | None = None) -> int:
    _harden_streams()
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help", "help"):
        print(_usage())
        return 0
    if command == "--version":
        print(f"shoal {shoal.__version__}")
        return 0
    try:
        module, _, function = _entry(command).partition(":")
        if module == "serve":  # Before the slow imports, until there is something to reload.
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
        status: int = getattr(importlib.import_module(f"shoal.cli.{module}"), function)(arguments)
    except ShoalError as error:
        from shoal.log.logs import report_fatal

        report_fatal(error.message)
        return 1
    except KeyboardInterrupt:
        return 130
    return status


def _harden_streams() -> None:
    # If a standard stream is closed, a socket takes its number, and children print into that.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Whatever the locale, as stderr is.


def _entry(command: str) -> str:
    if command in _COMMANDS:
        return _COMMANDS[command][0]
    if command.startswith("-"):
        raise ShoalError("flags go after a command, as in `shoal serve --model-repository=DIR`")
    close = closest(command, _COMMANDS)
    hint = f"did you mean `shoal {close}`?" if close else "see `shoal --help`"
    raise ShoalError(f"there is no command {command!r}; {hint}")


def _usage() -> str:
    lines = [f"  {name:<10} {summary}" for name, (_, summary) in _COMMANDS.items()]
    return "\n".join(["usage: shoal COMMAND [FLAGS]", "", *lines, "", "Each takes --help."])

"""The temporary scheduler of `shoal check --load`: a real one that shares nothing with a server.

The command starts this module as a child process, in a session of its own, and writes the settings
to its standard input. The child makes a temporary folder and runs the scheduler in it. When its
standard input closes, it stops its workers and removes the folder. The kernel closes that pipe
even if the command is killed. If the child is killed instead, the command removes the folder.
"""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final, NoReturn

import msgspec

from shoal.cli.check.scheduler_log import SchedulerLog
from shoal.cli.control_socket import NotRunningError, ask
from shoal.config.server.restrictions import SECRET_VARIABLES
from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.ipc.environment_folder import environment_folder
from shoal.ipc.messages.commands import GetStatistics
from shoal.linux.systemd import take_notifier
from shoal.log.logs import start_logging

# The only settings that are copied from the server's. Every other one has its default, or the value
# that `_temporary_settings` gives it.
LOAD_FLAGS: Final = (
    "model-config-name",
    "disable-auto-complete-config",
    "backend-directory",
    "backend-config",
    "environment-dir",
    "strict-outputs",
    "cpu-fallback",
    "min-supported-compute-capability",
    "host-policy",
    "gpu-health",
    "gpu-max-temperature",
    "rate-limit",
    "rate-limit-resource",
)
POLL_INTERVAL_S: Final = 0.03
# The longest wait for the scheduler to start, and for its reply to any command but a load.
COMMAND_TIMEOUT_S: Final = 60

_FINALIZE_LIMIT_S: Final = 5  # How long the models' `finalize` may take.
# How long the child waits for its scheduler to stop before exiting anyway.
_STOP_LIMIT_S: Final = 15
_EXIT_LIMIT_S: Final = 60  # How long the command waits for the child to clean up and exit.


def _temporary_settings(server: Settings, repositories: Sequence[str]) -> Settings:
    """Settings under which the scheduler opens no port, and writes only to folders of its own."""
    fields = (flag.replace("-", "_") for flag in LOAD_FLAGS)
    settings = Settings(**{field: getattr(server, field) for field in fields})
    # The folder may not exist yet. The server must create it, so that the server owns it.
    if not os.access(settings.environment_dir, os.W_OK):
        settings = msgspec.structs.replace(settings, environment_dir="")
    # The temporary folder goes beside the unpacked environments, because that place is on a disk
    # rather than in memory whenever possible.
    folder = environment_folder(settings).parent.absolute() / f"shoal-check-{secrets.token_hex(8)}"
    return msgspec.structs.replace(
        settings,
        # Every setting that names a folder to write to belongs here, inside `folder`.
        runtime_dir=str(folder),
        engine_cache_dir=str(folder / "engines"),
        release_dir=str(folder / "releases"),
        model_repository=tuple(repositories),
        model_control_mode="explicit",
        model_load_thread_count=1,  # So that versions do not slow each other's loads.
        exit_timeout_secs=_FINALIZE_LIMIT_S,
        busy_poll_microseconds=0,
        log_format="json",
        log_verbose=1,  # Workers then log the models that they ask for and do not find.
    )


@contextmanager
def temporary_scheduler(
    server: Settings, repositories: Sequence[str], log: SchedulerLog
) -> Iterator[Settings]:
    """Start a scheduler with no model loaded. Yields the settings with which `ask` finds it."""
    settings = _temporary_settings(server, repositories)
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=log.descriptor,
        stderr=log.descriptor,
        env={name: value for name, value in os.environ.items() if name not in SECRET_VARIABLES},
        start_new_session=True,  # A signal to the command's group must not stop the clean-up.
    )
    assert process.stdin is not None
    try:
        with suppress(BrokenPipeError):  # The child has exited, which the next call reports.
            process.stdin.write(msgspec.json.encode(settings) + b"\n")
        _wait_until_listening(process, settings)
        yield settings
    finally:
        process.stdin.close()
        try:
            process.wait(_EXIT_LIMIT_S)
        except subprocess.TimeoutExpired:
            process.kill()
        _remove_files(settings)


def _wait_until_listening(process: "subprocess.Popen[bytes]", settings: Settings) -> None:
    deadline_s = time.monotonic() + COMMAND_TIMEOUT_S
    while process.poll() is None:
        with suppress(NotRunningError):
            ask(settings, GetStatistics(), COMMAND_TIMEOUT_S)
            return
        if time.monotonic() > deadline_s:
            raise ShoalError(f"the temporary scheduler did not start within {COMMAND_TIMEOUT_S} s")
        time.sleep(POLL_INTERVAL_S)
    raise ShoalError(f"the temporary scheduler exited with status {process.returncode}")


def _remove_files(settings: Settings) -> None:
    shutil.rmtree(environment_folder(settings), ignore_errors=True)
    shutil.rmtree(settings.runtime_dir, ignore_errors=True)


def _child_main() -> NoReturn:
    """Run the scheduler in the child process, until standard input closes."""
    # Imported here, because the command's own process has no use for them.
    from shoal.cli.serve import raise_descriptor_limit
    from shoal.scheduler.shell.shell import run_scheduler

    settings = msgspec.json.decode(sys.stdin.buffer.readline(), type=Settings)
    start_logging(settings, "scheduler")
    # If the check runs inside a systemd unit, this scheduler must not send that unit's
    # notifications. Taking the notifier removes it from the environment.
    take_notifier()
    raise_descriptor_limit()
    # If memory runs out, have the kernel kill this process or its workers, which inherit the score,
    # rather than a real server.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    # A shell starts a background job with SIGINT ignored, and this process is stopped by SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    status = 1
    try:
        threading.Thread(target=_stop_when_input_closes, args=(settings,), daemon=True).start()
        status = run_scheduler(settings, {}, lambda outcomes, serving: None, max_instances=1)
    except ShoalError as error:
        print(error.message, flush=True)
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        _remove_files(settings)
        os._exit(status)  # A normal exit could hang on a thread that is in the middle of a scan.


def _stop_when_input_closes(settings: Settings) -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(_STOP_LIMIT_S)
    _remove_files(settings)
    os._exit(1)  # The kernel and the sweeper then kill the workers.


if __name__ == "__main__":
    _child_main()

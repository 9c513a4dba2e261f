"""Finds an engine's program, and the variables that it runs with."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Final

from msgspec import Struct

from shoal.config.repository.runtimes import ENVIRONMENT_FIELD, ENVIRONMENT_KEY
from shoal.errors import ConfigError, ShoalError
from shoal.workers.backends.interface import Context
from shoal.workers.backends.llm.output import ending
from shoal.workers.environments.interpreter import activated, find_python
from shoal.workers.environments.store import is_unpacked, unpacked

_NO_TELEMETRY: Final = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "TRTLLM_NO_USAGE_STATS": "1",
    "VLLM_NO_USAGE_STATS": "1",
}
# An engine's ranks are all on this machine. By default they listen for each other on its public
# address, with no authentication. The server's own environment may set these otherwise.
_LOOPBACK_ONLY: Final = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
}


class Program(Struct, frozen=True):
    path: Path
    variables: dict[str, str]
    python: Path | None = None  # That of an environment, whose scripts may name where it once was.

    def command(self, arguments: Sequence[str]) -> list[str]:
        return [*map(str, filter(None, (self.python, self.path))), *arguments]

    def beside(self, name: str) -> "Program":
        """Another program that was installed with this one."""
        return Program(self.path.resolve().with_name(name), self.variables, self.python)

    def output_of(self, arguments: Sequence[str]) -> str:
        """Run it to its end. The limit is that of the load."""
        label = f"`{self.path.name} {' '.join(arguments[:2])}`"
        try:
            ran = subprocess.run(
                self.command(arguments),
                env=self.variables,
                capture_output=True,
                text=True,
                errors="replace",
            )
        except OSError as error:
            raise ShoalError(f"cannot run {label}: {error.strerror}") from None
        if ran.returncode:
            raise ShoalError(f"{label} failed{ending(ran.stderr.splitlines())}")
        return ran.stdout


def find_program(
    name: str, installation: str, environment: Path | None, context: Context, scratch: Path
) -> Program:
    if environment is None:
        own = str(Path(sys.executable).parent)
        search = os.pathsep.join((own, os.environ.get("PATH", os.defpath)))
        if found := shutil.which(name, path=search):
            return Program(Path(found), _variables({**os.environ, "PATH": search}, context))
        hint = f"run `{installation}`, or name an environment that has it in {ENVIRONMENT_KEY}"
        raise ConfigError(f"the engine's program, {name}, is not installed", ("backend",), hint)
    try:
        if is_unpacked(environment):
            root = environment.resolve()
        else:
            root = unpacked(environment, scratch, context.files.environment_digest)
        python, variables = find_python(root), activated(root)
    except ShoalError as error:
        message = f"cannot use the environment {environment.name!r}: {error.message}"
        raise ConfigError(message, ENVIRONMENT_FIELD) from None
    if not (root / "bin" / name).is_file():
        message = f"the environment {environment.name!r} has no bin/{name}"
        raise ConfigError(message, ENVIRONMENT_FIELD, f"run `{installation}` in it")
    return Program(root / "bin" / name, _variables(variables, context), python)


def _variables(inherited: dict[str, str], context: Context) -> dict[str, str]:
    """The worker's own already name its GPUs, and mark what the scheduler is to end with it."""
    variables = _LOOPBACK_ONLY | inherited | _NO_TELEMETRY | {"PYTHONUNBUFFERED": "1"}
    if context.instance.kind == "CPU":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    if context.cores < len(os.sched_getaffinity(0)) and not context.instance.devices:
        variables.setdefault("OMP_NUM_THREADS", str(context.cores))
    return variables

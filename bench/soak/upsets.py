"""What the soak does to the server: it kills processes, and changes the repository."""

import math
import re
import signal
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from random import Random

import psutil

from bench.processes import alive
from bench.soak.subject import CODEC_HELPER, SoakError, Subject, eventually

ORIGINALS = Path(__file__).resolve().parent / "models"

_VICTIMS = {"worker": 6, "frontend": 3, CODEC_HELPER: 3, "gunicorn": 1}
_KILL_ECHO_S = 1.0  # What starts this soon after a kill may still meet the victim.
_GUNICORN_REST_S = 10  # The server rightly gives up on a Gunicorn that keeps dying young.
_BROKEN_CODE = (
    "def (",
    "raise RuntimeError('broken on purpose')",
    "import os; os.kill(os.getpid(), 9)",
)


class Killer:
    def __init__(self, server: Subject) -> None:
        self._last_kill_s = -math.inf
        self._last_gunicorn_s = -math.inf
        self._server = server

    def strike(self, random: Random) -> str:
        (role,) = random.choices(list(_VICTIMS), list(_VICTIMS.values()))
        if role == CODEC_HELPER:
            if self._kill(role, random):
                return role
            role = "worker"  # None is running at the moment.
        if role == "gunicorn":
            if time.monotonic() < self._last_gunicorn_s + _GUNICORN_REST_S:
                role = "frontend"
            else:
                self._last_gunicorn_s = time.monotonic()
        eventually(lambda: "" if self._kill(role, random) else f"no {role} has come back")
        return role

    def kill_workers_of(self, models: Collection[str]) -> None:
        """Return once they are dead, so that later answers come from their replacements."""
        victims = []
        for worker in self._server.roles()["worker"]:
            with suppress(psutil.NoSuchProcess):
                if any(model in " ".join(worker.cmdline()) for model in models):
                    self._last_kill_s = time.monotonic()
                    worker.kill()
                    victims.append(worker)
        if not victims:
            raise SoakError(f"found no worker of {', '.join(models)}")
        eventually(lambda: "a killed worker lives on" if any(map(alive, victims)) else "")

    def may_explain_failure(self, began_s: float) -> bool:
        return self._last_kill_s >= began_s - _KILL_ECHO_S

    def _kill(self, role: str, random: Random) -> bool:
        with suppress(psutil.NoSuchProcess):
            if processes := self._server.roles()[role]:
                self._last_kill_s = time.monotonic()
                random.choice(processes).kill()
                return True
        return False


class Editor:
    """Changes the models that have code of their own, each change in one atomic step."""

    def __init__(self, server: Subject, repository: Path) -> None:
        self._server = server
        self._repository = repository
        self._versions = {path.parts[-3]: 1 for path in sorted(ORIGINALS.glob("*/1/model.py"))}

    def change(self, random: Random) -> str:
        """Often before the last change has loaded: a load that is overtaken must leave nothing."""
        model = random.choice(list(self._versions))
        kind = random.choice(("version", "code", "instances", "broken", "nothing"))
        if kind == "version":
            self._add_version(model)
        elif kind == "code":
            self._rewrite_code(model)
        elif kind == "instances":
            count = f"count: {random.randint(1, 3)}"
            self._write(model, "config.pbtxt", re.sub(r"count: \d+", count, _config(model)))
        elif kind == "broken":
            self._break_for_a_while(model, random)
        self._server.process.send_signal(signal.SIGHUP)
        return kind

    def restore(self) -> None:
        """Go back to the first configurations, and wait until a new version of each serves."""
        for model in self._versions:
            self._write(model, "config.pbtxt", _config(model))
            self._add_version(model)
        self._server.process.send_signal(signal.SIGHUP)
        eventually(self._stale)

    def _stale(self) -> str:
        for model, version in self._versions.items():
            if not self._server.answers(f"/v2/models/{model}/versions/{version}/ready"):
                return f"version {version} of {model} was never loaded"
        return ""

    def _break_for_a_while(self, model: str, random: Random) -> None:
        """A new version is broken, so that a killed worker of the old one can still be replaced."""
        if random.random() < 0.25:
            self._write(model, "config.pbtxt", _config(model) + "input [")
        self._add_version(model, random.choice(_BROKEN_CODE))
        self._server.process.send_signal(signal.SIGHUP)
        time.sleep(random.uniform(0.2, 1.5))
        self._write(model, "config.pbtxt", _config(model))
        self._rewrite_code(model)

    def _add_version(self, model: str, addition: str = "") -> None:
        self._versions[model] += 1
        staged = self._repository / ".staged"
        staged.mkdir()
        (staged / "model.py").write_text(_code(model) + addition)
        staged.rename(self._repository / model / str(self._versions[model]))

    def _rewrite_code(self, model: str) -> None:
        self._write(model, f"{self._versions[model]}/model.py", _code(model))

    def _write(self, model: str, name: str, text: str) -> None:
        staged = self._repository / ".staged"
        staged.write_text(text)
        staged.replace(self._repository / model / name)


def _config(model: str) -> str:
    return (ORIGINALS / model / "config.pbtxt").read_text()


def _code(model: str) -> str:
    return (ORIGINALS / model / "1/model.py").read_text()

"""`shoal reload`, `shoal rollback` and `shoal rollout`, run as an operator runs them.

Each returns None if the server says that it did what was asked, and otherwise the server's reason.
"""

import json
import subprocess
from typing import Any

from bench.soak.subject import PATIENCE_S, SoakError, Subject

# On a busy machine a new release is often slower by chance, which must not end its rollout.
_ANY_LATENCY = "--max-slowdown=10000"
_SHORT_STEPS = ("--step-secs=0.3", "--step-requests=5")
# No step can get this many requests in its time, so the server must go back by itself.
_IMPOSSIBLE_STEPS = ("--step-secs=0", "--step-requests=1000000", "--step-limit-secs=1")


class Commands:
    def __init__(self, server: Subject) -> None:
        self._server = server

    def reload(self, models: list[str]) -> str | None:
        return _first_failure(self._run("reload", *models))

    def roll_back(self, model: str) -> str | None:
        return _first_failure(self._run("rollback", model))

    def roll_out(self, model: str) -> str | None:
        return self._roll_out(model, "--steps=25,50,100", *_SHORT_STEPS)

    def roll_out_and_give_up(self, model: str) -> str | None:
        return self._roll_out(model, "--steps=50,100", *_IMPOSSIBLE_STEPS)

    def shadow(self, model: str) -> str | None:
        return self._roll_out(model, "--shadow", *_SHORT_STEPS)

    def _roll_out(self, model: str, *flags: str) -> str | None:
        report = self._run("rollout", model, _ANY_LATENCY, *flags)
        return None if report["state"] == "completed" else report["reason"]

    def _run(self, *arguments: str) -> dict[str, Any]:
        name = f"`shoal {' '.join(arguments)}`"
        argv = self._server.command_line(*arguments, "--json")
        try:
            result = subprocess.run(argv, capture_output=True, text=True, timeout=PATIENCE_S)
            report = json.loads(result.stdout)
        except subprocess.TimeoutExpired:
            raise SoakError(f"{name} did not return in {PATIENCE_S} s") from None
        except json.JSONDecodeError:
            raise SoakError(f"{name} printed no report: {result.stderr}") from None
        if "error" in report:
            raise SoakError(f"{name} was refused: {report['error']}")
        return report


def _first_failure(report: dict[str, Any]) -> str | None:
    return next((one["reason"] for one in report["models"] if one["change"] == "failed"), None)

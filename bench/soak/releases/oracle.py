"""Which releases an answer may come from, judged only by the soak's own clock and commands.

A release may serve from just before the command that brings it in begins, until the command that
takes it out has returned. An answer is right if all of its marks name one release, and that release
may have served at some moment between the start of the request and its end.
"""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from bench.soak.answers import Answer, Question, payload
from bench.soak.releases.marked import FIRST_RELEASE, GROUPS, MODELS, PYTHON_MARKS, Group
from bench.soak.subject import SoakError, eventually

_MOST_BYTES = 64


@dataclass
class _Period:
    release: int
    from_s: float
    until_s: float = math.inf


class Oracle:
    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()  # Of answers, by how many releases were allowed.
        self._lock = threading.Lock()
        self._periods = {group: [_Period(FIRST_RELEASE, -math.inf)] for group in GROUPS}
        self._last_asked_s = dict.fromkeys(MODELS, -math.inf)  # Of requests that were answered.

    def allow(self, group: Group, release: int) -> None:
        """Call it before a command that may make this release serve."""
        with self._lock:
            self._periods[group].append(_Period(release, time.monotonic()))

    def allow_only(self, group: Group, release: int) -> None:
        """Call it once the command has returned, with the release that it must have left."""
        with self._lock:
            for period in self._periods[group]:
                if period.release != release:
                    period.until_s = min(period.until_s, time.monotonic())

    def ask_and_check(
        self, random: Random, ask: Callable[[Question, dict[str, int]], Answer]
    ) -> None:
        question = Question(random.choice(list(MODELS)), payload(random, _MOST_BYTES))
        began_s = time.monotonic()
        answer = ask(question, {})
        self._check(question.model, _release_of(question, answer), began_s, time.monotonic())

    def wait_for_answers(self) -> None:
        """Wait until each model has rightly answered a request that began after this call."""
        since_s = time.monotonic()

        def silent() -> str:
            models = [model for model in MODELS if self._last_asked_s[model] < since_s]
            return f"no answer from {', '.join(models)}" if models else ""

        eventually(silent)

    def _check(self, model: str, release: int, began_s: float, ended_s: float) -> None:
        group, _ = MODELS[model]
        with self._lock:
            allowed = {
                period.release
                for period in self._periods[group]
                if period.from_s <= ended_s and began_s <= period.until_s
            }
            if release not in allowed:
                expected = " or ".join(map(str, sorted(allowed)))
                raise SoakError(f"{model} answered from release {release}, and not {expected}")
            self.counts[len(allowed)] += 1
            self._last_asked_s[model] = max(self._last_asked_s[model], began_s)


def _release_of(question: Question, answer: Answer) -> int:
    _, outputs = MODELS[question.model]
    sizes = {"python_marks": PYTHON_MARKS, "onnx_marks": question.data.size}
    marks = {name: answer.outputs[name].ravel().tolist() for name in outputs}
    if any(len(marks[name]) != sizes[name] for name in outputs):
        raise SoakError(f"{question.model} answered with the wrong number of marks: {marks}")
    releases = set().union(*marks.values())
    if len(releases) > 1:
        raise SoakError(f"one answer of {question.model} mixes releases: {marks}")
    return releases.pop()

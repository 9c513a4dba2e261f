"""Jobs for the tests of helpers, which import this module by name."""

import os
import signal
import time
from pathlib import Path

from msgspec import Struct

from shoal.errors import Code, ShoalError
from shoal.frontend.offload.jobs import HelperJob
from shoal.frontend.statuses import FieldError, HttpError

ERRORS = {
    "plain": ShoalError("no such \ud800", Code.NOT_FOUND),
    "status": HttpError(413, "too large"),
    "field": FieldError("prompt", "wrong"),
    "bug": KeyError("a bug"),
}


class Report(Struct):
    pid: int
    variables: list[str]


class Reverse(HelperJob[Report]):
    def run(self, inputs):
        return Report(os.getpid(), list(os.environ)), [bytes(one)[::-1] for one in inputs]


class Raise(HelperJob[None]):
    kind: str

    def run(self, inputs):
        raise ERRORS[self.kind]


class Crash(HelperJob[None]):
    def run(self, inputs):
        os.kill(os.getpid(), signal.SIGKILL)


class Allocate(HelperJob[None]):
    size_bytes: int

    def run(self, inputs):
        bytes(self.size_bytes)
        return None, []


class Block(HelperJob[None]):
    """Writes its pid to a file, and runs until the file has gone."""

    path: str

    def run(self, inputs):
        (draft := Path(self.path + ".draft")).write_text(str(os.getpid()))
        path = draft.rename(self.path)
        while path.exists():
            time.sleep(0.005)
        return None, []

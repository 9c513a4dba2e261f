"""What is sent to each model, and what must come back, whichever protocol carries it."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

import numpy as np

from bench.soak.subject import SoakError

SMALL_BYTES = 200_000
LARGE_BYTES = 12 << 20  # Past the size at which a tensor gets a segment of its own.
# As JSON or as typed contents, tensors of these sizes are too costly for a frontend's event loop.
COSTLY_BYTES = (100_000, 1 << 20)
PIECE_BYTES = 4096  # As the model `cutter` cuts them.
FAVOURITES = 64  # Inputs of the cached model. Their outputs do not all fit in the cache.
DTYPES = {"UINT8": np.uint8, "UINT32": np.uint32}


class RefusedError(Exception):
    """The server answered with an error of its own, or the connection was lost."""


@dataclass(frozen=True)
class Answer:
    version: int
    outputs: dict[str, np.ndarray]


@dataclass(frozen=True)
class Question:
    model: str
    data: np.ndarray

    def check(self, answer: Answer) -> None:
        data, outputs = self.data, answer.outputs
        subject = f"{data.size} bytes to version {answer.version} of {self.model}"
        _check_read(subject, outputs["checks"], data)
        addend = np.uint8(answer.version % 256)
        if self.model == "chain":  # Its answer does not say which version of its step ran.
            _check_read(f"{subject}, second step", outputs["checks_of_sum"], outputs["sum"])
            (addend,) = outputs["sum"][0, :1] - data[:1]
        if not np.array_equal(outputs["sum"], [data + addend]):
            raise SoakError(f"{subject}: the answer is wrong")


def payload(random: Random, most_bytes: int, least_bytes: int = 1) -> np.ndarray:
    """Random bytes, with every order of magnitude as likely as any other."""
    size_bytes = int(math.exp(random.uniform(math.log(least_bytes), math.log(most_bytes))))
    generator = np.random.default_rng(random.getrandbits(64))
    return np.frombuffer(generator.bytes(size_bytes), np.uint8)


def question(random: Random, most_bytes: int, least_bytes: int = 1) -> Question:
    """For a model with batches, one without, or an ensemble."""
    model = random.choice(("batched", "single", "chain"))
    return Question(model, payload(random, most_bytes, least_bytes))


def costly_question(random: Random) -> Question:
    least_bytes, most_bytes = COSTLY_BYTES
    return question(random, most_bytes, least_bytes)


def compressible_question(random: Random) -> Question:
    """gRPC sends a message as it is, unless compression makes it smaller."""
    plain = question(random, LARGE_BYTES // 4, least_bytes=1000)
    return Question(plain.model, plain.data & 0x11)


def favourite_question(random: Random) -> Question:
    return Question("cached", payload(Random(random.randrange(FAVOURITES)), LARGE_BYTES // 4))


def check_pieces(data: np.ndarray, checks: list[list[int]], error: str) -> None:
    """The ensemble `pipeline` streams a checksum for each piece. An error may cut that short."""
    pieces = [data[start : start + PIECE_BYTES] for start in range(0, data.size, PIECE_BYTES)]
    expected = [[zlib.crc32(piece), 0] for piece in pieces]
    if checks != (expected[: len(checks)] if error else expected):
        raise SoakError(f"{data.size} bytes to the pipeline: the stream is wrong")
    if error:
        raise RefusedError(error)


def run_sequence(random: Random, ask: Callable[[Question, dict[str, int]], Answer]) -> None:
    """Now and then it is abandoned, for the server to end."""
    sequence_id, length, checksum = random.randrange(1, 1 << 62), random.randint(1, 6), 0
    ends = random.random() > 0.02
    for index in range(length):
        data = payload(random, SMALL_BYTES)
        checksum = zlib.crc32(data, checksum)
        flags = {"sequence_start": index == 0, "sequence_end": ends and index == length - 1}
        answer = ask(Question("tally", data), {"sequence_id": sequence_id, **flags})
        if answer.outputs["checksum"].item() != checksum:
            raise SoakError(f"request {index} of sequence {sequence_id} ran on the wrong state")


def _check_read(subject: str, checks: np.ndarray, data: np.ndarray) -> None:
    checksum, damage = checks.ravel()
    if checksum != zlib.crc32(data):
        raise SoakError(f"{subject}: the model read other bytes than were sent")
    if damage:
        raise SoakError(f"{subject}: an input that the model kept has changed")

"""The standard models that each backend builds in its own format, and what a backend may lack."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from enum import Enum, auto

from shoal.config.datatypes import BYTES, DATATYPES

NUMERIC = tuple(name for name in DATATYPES if name != BYTES)
TABLE = (10.0, 11.0, 12.0, 13.0)
MAX_ROWS = 8
MAX_LENGTH = 64  # No test gives any other variable axis more than this.


@dataclass(frozen=True)
class Port:
    name: str
    datatype: str
    # The whole shape. A letter is a variable size, equal wherever it appears. N counts the rows,
    # up to MAX_ROWS; the others may be 0.
    shape: tuple[int | str, ...]


@dataclass(frozen=True)
class Blueprint:
    operation: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]


def echo(datatypes, shape=("N", "K")):
    """OUTPUTn = INPUTn."""
    inputs, outputs = (
        tuple(Port(f"{side}{index}", datatype, shape) for index, datatype in enumerate(datatypes))
        for side in ("INPUT", "OUTPUT")
    )
    return Blueprint("echo", inputs, outputs)


ECHO = echo(("FP32", "INT32"))
TEXT = echo((BYTES,), ("N",))

# For a forest, whose tensors have fixed names. output__0 = input__0's first column, which holds
# whole numbers below STEPS.
STEPS = 128
STAIRS = Blueprint(
    "stairs", (Port("input__0", "FP32", ("N", 6)),), (Port("output__0", "FP32", ("N", 1)),)
)

# OUTPUT0 = TABLE[INPUT0]. An index out of range is an error.
LOOKUP = Blueprint(
    "lookup", (Port("INPUT0", "INT64", ("N", 2)),), (Port("OUTPUT0", "FP32", ("N", 2)),)
)

# OUTPUT0 = INPUT0 twice, joined on axis 0. OUTPUT1 = INPUT0 without its first row.
MISCOUNT = Blueprint(
    "miscount",
    (Port("INPUT0", "FP32", ("N", 2)),),
    (Port("OUTPUT0", "FP32", ("M", 2)), Port("OUTPUT1", "FP32", ("L", 2))),
)

# NEXT = PAST + INPUT0. OUTPUT0 = NEXT + START.
ACCUMULATE = Blueprint(
    "accumulate",
    tuple(Port(name, "INT32", ("N", 1)) for name in ("INPUT0", "START", "PAST")),
    tuple(Port(name, "INT32", ("N", 1)) for name in ("OUTPUT0", "NEXT")),
)

# OUTPUT0 = INPUT0, which comes flattened. OUTPUT1 = LENGTHS, a batch input.
RAGGED = Blueprint(
    "echo",
    (Port("INPUT0", "FP32", ("K",)), Port("LENGTHS", "INT32", ("N", 1))),
    (Port("OUTPUT0", "FP32", ("K",)), Port("OUTPUT1", "INT32", ("N", 1))),
)


class Ability(Enum):
    ECHOES = auto()  # A model may have any tensors. Without this, it can build only STAIRS.
    COMPUTES = auto()  # It can build more than `echo`, and takes tensors that the server supplies.
    REFUSES = auto()  # A model can fail on a value, such as an index out of range.
    JOINS = auto()  # It runs a batch as one set of tensors.
    SIGNATURE = auto()  # Its file gives the shapes and datatypes of the inputs.
    EMPTY = auto()  # It takes tensors with no elements. Without this, it must refuse them.
    FILE = auto()  # It reads a model file.


@dataclass(frozen=True)
class Subject:
    """One row of the table: a backend, or one of its formats."""

    name: str
    config: str  # What selects it in config.pbtxt.
    build: Callable[[Blueprint], dict]  # The model's files, as `write_model` takes them.
    datatypes: tuple[str, ...] = tuple(DATATYPES)
    lacks: Mapping[Ability, str] = field(default_factory=dict)  # Each with its reason.
    marks: tuple = ()
    surroundings: Callable = nullcontext  # A context manager around each test, for any fakes.

    @property
    def simplest(self):
        return STAIRS if Ability.ECHOES in self.lacks else ECHO

    @property
    def numeric(self):
        return tuple(name for name in self.datatypes if name != BYTES)

"""The protocol's version follows from the schema of the messages."""

import subprocess
import sys
from enum import IntEnum

from msgspec import defstruct

from shoal.ipc.messages.version import protocol_version, schema_hash


def schema(inner_fields=(("a", int), ("b", str)), members=("ON", "OFF")):
    inner = defstruct("Inner", [*inner_fields, ("switch", IntEnum("Switch", members))])
    return defstruct("Outer", [("inner", dict[str, list[inner]] | None)])


def test_a_change_anywhere_in_a_message_changes_the_version():
    variants = [
        schema(),
        schema([("a", int)]),
        schema([("a", int), ("c", str)]),
        schema([("b", str), ("a", int)]),
        schema([("a", float), ("b", str)]),
        schema(members=("OFF", "ON")),
    ]
    assert len({schema_hash(one) for one in variants}) == len(variants)
    assert schema_hash(schema()) == schema_hash(variants[0])


def test_another_process_computes_the_same_version():
    code = "from shoal.ipc.messages.version import protocol_version as v; print(v())"
    assert int(subprocess.check_output([sys.executable, "-c", code])) == protocol_version()

"""Parses `--host-policy`, and reads and writes lists of CPU cores such as 0-3,8."""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import Final

from msgspec import Struct

from shoal.config.server.options import checked_by
from shoal.errors import ShoalError

_MAX_CORES: Final = 8192  # The most that Linux can be built for.


class HostPolicy(Struct):
    """The CPU cores that a named policy pins workers to: a list, or those of a NUMA node."""

    cores: tuple[int, ...] = ()  # If given, these are used instead of the node's.
    numa_node: int | None = None


def host_policies(entries: Iterable[str]) -> dict[str, HostPolicy]:
    """The policies by name. A later entry for the same name and key wins. Raises `ShoalError`."""
    policies: dict[str, HostPolicy] = {}
    for entry in entries:
        if not (match := re.fullmatch(r"([^,]+),(cpu-cores|numa-node)=(.*)", entry)):
            raise ShoalError("expected NAME,cpu-cores=LIST or NAME,numa-node=N")
        name, setting, value = match.groups()
        policy = policies.setdefault(name, HostPolicy())
        if setting == "cpu-cores":
            policy.cores = read_cores(value)
        elif re.fullmatch(r"\s*[0-9]{1,4}\s*", value):
            policy.numa_node = int(value)
        else:
            raise ShoalError(f"expected the number of a NUMA node, such as 0, got {value!r}")
    return policies


def read_cores(text: str) -> tuple[int, ...]:
    cores: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,4})(?:-([0-9]{1,4}))?\s*", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < _MAX_CORES:
            raise ShoalError(f"expected cores and rising ranges, such as 0-3,8, got {text!r}")
        cores.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return tuple(sorted(cores))


def write_cores(cores: Iterable[int]) -> str:
    runs = groupby(enumerate(sorted(cores)), key=lambda pair: pair[1] - pair[0])
    spans = ([core for _, core in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


HOST_POLICY: Final = checked_by("NAME,KEY=VALUE", lambda entry: host_policies([entry]))

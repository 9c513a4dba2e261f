"""How many cores and how much memory this process may use: the machine's, within its cgroups.

A container sees all the cores and memory of its host. Its real limits are in the files of its
control group and of each group above it, in version 1 or 2 of the kernel's interface, or in both.
"""

import math
import os
import re
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import Final

_PROCESS: Final = Path("/proc/self")
_MEMORY_FILES: Final = ("memory.max", "memory.high", "memory.limit_in_bytes")


def usable_cores(process: Path = _PROCESS) -> int:
    count = len(os.sched_getaffinity(0))
    return min(count, quota_cores(process) or count)


def quota_cores(process: Path = _PROCESS) -> int | None:
    """The lowest CPU quota that applies, rounded up to whole cores."""
    quotas = [quota for group in _groups("cpu", process) if (quota := _quota(group))]
    return math.ceil(min(quotas)) if quotas else None


def usable_memory_bytes(process: Path = _PROCESS) -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _groups("memory", process):
        for name in _MEMORY_FILES:
            limits += _numbers(group / name)
    return min(limits)


def share_of_cores(usable: Set[int], own: Sequence[int], pinnings: Sequence[Sequence[int]]) -> int:
    """How many cores one instance should use, given that its model's other instances need some.

    `usable` are the cores that this instance can run on, and `own` the cores that it is pinned to.
    `pinnings` has the pinned cores of every instance of the model, empty for one that is not
    pinned.
    """
    sharing = sum(not cores or cores == own or not usable.isdisjoint(cores) for cores in pinnings)
    share = len(usable) // max(1, sharing)
    if quota := quota_cores():
        # Every instance draws on the cgroup's quota, wherever it is pinned.
        share = min(share, quota // max(1, len(pinnings)))
    return max(1, share)


def _quota(group: Path) -> float | None:
    """One control group's CPU quota in cores, or None if it has none."""
    numbers = _numbers(group / "cpu.max") or [
        *_numbers(group / "cpu.cfs_quota_us"),
        *_numbers(group / "cpu.cfs_period_us"),
    ]
    return numbers[0] / numbers[1] if len(numbers) == 2 else None


def _numbers(file: Path) -> list[int]:
    """The numbers in a cgroup file. Empty if it is missing, or says "no limit" with `max` or -1."""
    with suppress(OSError, ValueError):
        numbers = [int(word) for word in file.read_text().split()]
        if all(number > 0 for number in numbers):
            return numbers
    return []


def _groups(controller: str, process: Path) -> Iterator[Path]:
    """The folders of this process's group, and of as many of its ancestors as are mounted."""
    try:
        memberships = os.fsdecode((process / "cgroup").read_bytes()).splitlines()
        mounts = os.fsdecode((process / "mountinfo").read_bytes()).splitlines()
    except OSError:
        return
    paths = {}  # By the type of file system.
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths["cgroup2"] = Path(path)
        elif controller in controllers.split(","):
            paths["cgroup"] = Path(path)
    for line in mounts:
        mount, _, source = line.partition(" - ")
        kind, options = source.partition(" ")[0], source.rpartition(" ")[2].split(",")
        if kind not in paths or (kind == "cgroup" and controller not in options):
            continue
        root, top = (Path(_unescaped(field)) for field in mount.split(" ")[3:5])
        if paths[kind].is_relative_to(root) and ".." not in paths[kind].parts:
            below = paths[kind].relative_to(root)
            yield from (top / step for step in (below, *below.parents))


def _unescaped(field: str) -> str:
    """Decode a mount's path, in which the kernel writes spaces and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)

"""Reading the limits of cgroups, from folders that are laid out as the kernel's are."""

import os

import pytest

from shoal.config.server import capacity
from shoal.config.server.capacity import (
    quota_cores,
    share_of_cores,
    usable_cores,
    usable_memory_bytes,
)

MIB = 1 << 20
RAM_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@pytest.fixture
def process(tmp_path):
    def lay_out(memberships, mounts, files):
        """Each mount is its root, its folder, its type and its options."""
        lines = [
            f"1 0 0:1 {root} {tmp_path}/{folder} rw shared:1 - {kind} cgroup {options}\n"
            for root, folder, kind, options in mounts
        ]
        for name, text in {"cgroup": memberships, "mountinfo": "".join(lines), **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return lay_out


def limits(process):
    return quota_cores(process), usable_memory_bytes(process)


def test_the_lowest_limit_of_a_group_and_its_ancestors_applies(process):
    files = {
        "fs/pod/cpu.max": "250000 100000\n",
        "fs/pod/memory.max": f"{512 * MIB}\n",
        "fs/pod/box/cpu.max": "800000 100000\n",
        "fs/pod/box/memory.max": "max\n",
        "fs/pod/box/memory.high": f"{256 * MIB}\n",
        "fs/pod/box/app/cpu.max": "max 100000\n",
        "fs/other/cpu.max": "1000 100000\n",
    }
    found = process("0::/pod/box/app\n", [("/", "fs", "cgroup2", "rw")], files)
    assert limits(found) == (3, 256 * MIB)


def test_a_container_with_its_own_namespace_finds_its_limits_at_the_top(process, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    files = {"my fs/cpu.max": "50000 100000\n", "my fs/memory.max": f"{64 * MIB}\n"}
    found = process("0::/\n", [("/", r"my\040fs", "cgroup2", "rw")], files)
    assert (usable_cores(found), usable_memory_bytes(found)) == (1, 64 * MIB)


def test_version_1_is_read_where_only_the_containers_group_is_mounted(process):
    memberships = "5:cpuset:/\n4:cpu,cpuacct:/docker/a/job\n3:memory:/docker/a\n0::/\n"
    mounts = [
        ("/", "unified", "cgroup2", "rw"),
        ("/docker/a", "cpu", "cgroup", "rw,cpu,cpuacct"),
        ("/docker/a", "memory", "cgroup", "rw,memory"),
    ]
    files = {
        "cpu/cpu.cfs_quota_us": "200000\n",
        "cpu/cpu.cfs_period_us": "50000\n",
        "cpu/job/cpu.cfs_quota_us": "-1\n",
        "cpu/job/cpu.cfs_period_us": "100000\n",
        "memory/memory.limit_in_bytes": f"{128 * MIB}\n",
    }
    assert limits(process(memberships, mounts, files)) == (4, 128 * MIB)


def test_without_a_limit_the_machine_counts(process, tmp_path):
    assert limits(tmp_path / "no proc") == (None, RAM_BYTES)
    files = {"memory/memory.limit_in_bytes": "9223372036854771712\n"}
    found = process("3:memory:/\n", [("/", "memory", "cgroup", "rw,memory")], files)
    assert limits(found) == (None, RAM_BYTES)


@pytest.mark.parametrize(("quota", "share"), [(None, 32), (8, 4), (1, 1), (128, 32)])
def test_instances_share_the_quota(monkeypatch, quota, share):
    monkeypatch.setattr(capacity, "quota_cores", lambda: quota)
    assert share_of_cores(set(range(64)), (), [(), ()]) == share

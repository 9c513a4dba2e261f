"""Turns the settings, and what this machine has, into the rules for placing and watching GPUs."""

import ctypes
import os
from collections.abc import Set
from pathlib import Path
from typing import Final

from shoal.config.devices import GpuRules
from shoal.config.server.gpu_faults import actions
from shoal.config.server.host_policies import HostPolicy, host_policies, read_cores, write_cores
from shoal.config.server.settings import Settings
from shoal.errors import ShoalError

_NVML: Final = "libnvidia-ml.so.1"
_NUMA_NODES: Final = Path("/sys/devices/system/node")


def gpu_rules(settings: Settings) -> GpuRules:
    allowed = os.sched_getaffinity(0)
    return GpuRules(
        monitored=_has_nvml(),
        visible=os.environ.get("CUDA_VISIBLE_DEVICES"),
        cpu_fallback=settings.cpu_fallback,
        min_capability=settings.min_supported_compute_capability,
        host_policies={
            name: policy_cores(name, policy, allowed, _NUMA_NODES)
            for name, policy in host_policies(settings.host_policy).items()
        },
        actions=actions(settings.gpu_health),
        probe_ns=int(settings.gpu_probe_secs * 1e9),
        patience_ns=int(settings.gpu_timeout_secs * 1e9),
    )


def policy_cores(name: str, policy: HostPolicy, allowed: Set[int], nodes: Path) -> tuple[int, ...]:
    """Of a NUMA node, the server takes the cores that it may use. Listed ones, it needs all of."""
    flag, usable = f"--host-policy {name!r}", f"the server may use only {write_cores(allowed)}"
    if denied := set(policy.cores) - allowed:
        raise ShoalError(f"{flag} names the cores {write_cores(denied)}, and {usable}")
    if policy.numa_node is None:
        return policy.cores
    node = f"NUMA node {policy.numa_node}"
    try:
        listed = (nodes / f"node{policy.numa_node}" / "cpulist").read_text().strip()
    except OSError:
        raise ShoalError(f"{flag} names {node}, which this machine lacks; see `lscpu`") from None
    near = tuple(core for core in (read_cores(listed) if listed else ()) if core in allowed)
    if not (policy.cores or near):
        raise ShoalError(f"{flag} names {node}, whose cores are {listed or 'none'}, and {usable}")
    return policy.cores or near


def _has_nvml() -> bool:
    """Nothing in the library is called: any call may hang, so only the monitor makes them."""
    try:
        ctypes.CDLL(_NVML)
    except OSError:
        return False
    return True

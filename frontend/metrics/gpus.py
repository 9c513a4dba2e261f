"""The metrics of each GPU and MIG slice that the server sees: NVML's readings, and its health."""

from collections.abc import Callable
from typing import Final

from shoal.ipc.reports.devices import DeviceReading, GpuReport
from shoal.ipc.reports.metrics import Family, Labels, MetricKind, Series

_READINGS: Final[dict[str, tuple[str, Callable[[DeviceReading], float | None]]]] = {
    "nv_gpu_utilization": ("Share of time with a kernel running", lambda r: r.utilization),
    "nv_gpu_memory_total_bytes": ("Size of the memory", lambda r: r.memory_total_bytes),
    "nv_gpu_memory_used_bytes": ("Memory in use", lambda r: r.memory_used_bytes),
    "nv_gpu_power_usage": ("Power drawn, in watts", lambda r: r.power_watts),
    "nv_gpu_power_limit": ("Limit on power, in watts", lambda r: r.power_limit_watts),
    "nv_energy_consumption": ("Joules since the monitor started", lambda r: r.energy_joules),
    "shoal_gpu_temperature_celsius": ("Temperature", lambda r: r.temperature_celsius),
}


def gpu_families(report: GpuReport, readings: bool) -> list[Family]:
    """Return the health metrics, and NVML's readings too if `readings` is true.

    A reading that NVML does not have for a device gets no series.
    """
    if not report.monitored:
        return []
    seen = [(_labels(one.device.uuid), one) for one in report.devices if one.ordinal is not None]
    families = [
        Family(
            name,
            MetricKind.COUNTER if name == "nv_energy_consumption" else MetricKind.GAUGE,
            description,
            [
                Series(labels, value=value)
                for labels, one in seen
                if (value := read(one.reading)) is not None
            ],
        )
        for name, (description, read) in (_READINGS.items() if readings else ())
    ]
    healthy = [Series(labels, value=int(not one.quarantine)) for labels, one in seen]
    faults = [
        Series((*labels, ("kind", kind)), value=count)
        for labels, one in seen
        for kind, count in one.faults.items()
    ]
    up = [Series((), value=int(not report.problem))]
    return [
        *families,
        Family("shoal_gpu_healthy", MetricKind.GAUGE, "0 while it is quarantined", healthy),
        Family("shoal_gpu_faults_total", MetricKind.COUNTER, "Faults, by kind", faults),
        Family("shoal_gpu_monitor_up", MetricKind.GAUGE, "1 while NVML answers", up),
    ]


def _labels(uuid: str) -> Labels:
    return (("gpu_uuid", uuid),)

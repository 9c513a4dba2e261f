"""What the kernel says of the machine and of each worker. Read it off the event loop."""

import time
from collections.abc import Iterable
from typing import Final

import psutil
from msgspec import Struct

from shoal.frontend.metrics.text import Exposition, Metric, label_text
from shoal.ipc.reports.metrics import Labels
from shoal.ipc.reports.scrapes import VersionMetrics

_UTILIZATION: Final = Metric("nv_cpu_utilization", "gauge", "Share of all cores' time in use")
_TOTAL: Final = Metric("nv_cpu_memory_total_bytes", "gauge", "Size of the machine's memory")
_USED: Final = Metric("nv_cpu_memory_used_bytes", "gauge", "Memory that is not available")
_MEMORY: Final = Metric("shoal_worker_resident_memory_bytes", "gauge", "Resident size of a worker")
_CPU: Final = Metric("shoal_worker_cpu_seconds_total", "counter", "CPU time of its workers")


class Post(Struct):
    """An instance's name, and its workers: two during a reload, none between two."""

    labels: Labels
    ended_cpu_ns: int
    pids: list[int] = []


def posts_of(report: VersionMetrics) -> Iterable[Post]:
    statistics = report.statistics
    posts: dict[str, Post] = {}
    for instance in report.instances:
        if (post := posts.get(instance.name)) is None:
            # Not `instance`, which is Prometheus's own label for the server.
            own = ("model", instance.model), ("model_instance", instance.name)
            labels = (*report.tags, *own, ("version", str(instance.version)))
            ended_cpu_ns = statistics.instance_counts[instance.name].ended_cpu_ns
            post = posts[instance.name] = Post(labels, ended_cpu_ns)
        if instance.worker:
            post.pids.append(instance.pid)
    return posts.values()


def add_workers(exposition: Exposition, posts: list[Post]) -> None:
    for post in posts:
        if not all(post.pids):
            continue  # One has only just gone.
        resident_bytes, cpu_s = 0, post.ended_cpu_ns / 1e9
        try:
            for process in map(psutil.Process, post.pids):
                times = process.cpu_times()
                cpu_s += times.user + times.system
                resident_bytes += process.memory_info().rss
        except (psutil.Error, OSError):
            continue  # Leave it out: a counter that fell would seem to have been reset.
        labels = label_text(post.labels)
        exposition.add(_MEMORY, labels, resident_bytes)
        exposition.add(_CPU, labels, round(cpu_s, 3))


class Machine:
    """Utilization is over the time between two readings, which are at least an interval apart."""

    def __init__(self, interval_s: float) -> None:
        self._interval_s = interval_s
        self._due_s = 0.0
        self._busy_s, self._total_s = _cpu_times()
        self._utilization = 0.0

    def add_to(self, exposition: Exposition) -> None:
        if time.monotonic() >= self._due_s:
            busy_s, total_s = _cpu_times()
            if total_s > self._total_s:
                share = (busy_s - self._busy_s) / (total_s - self._total_s)
                self._utilization = round(min(max(share, 0.0), 1.0), 4)
                self._busy_s, self._total_s = busy_s, total_s
                self._due_s = time.monotonic() + self._interval_s
        memory = psutil.virtual_memory()
        exposition.add(_UTILIZATION, "", self._utilization)
        exposition.add(_TOTAL, "", memory.total)
        exposition.add(_USED, "", memory.total - memory.available)


def _cpu_times() -> tuple[float, float]:
    """Busy and total. A guest's time is in `user` and `nice` already."""
    try:
        times = psutil.cpu_times()
    except OSError:  # /proc/stat is hidden, which must not stop a frontend.
        return 0.0, 0.0
    total_s = sum(times) - times.guest - times.guest_nice
    return total_s - times.idle - times.iowait, total_s

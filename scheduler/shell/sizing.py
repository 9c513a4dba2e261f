"""Turns the settings, and the size of this machine, into the scheduler's limits."""

import logging
import os
import secrets
import shutil
import time
from typing import Final

from shoal.config.server.capacity import usable_cores, usable_memory_bytes
from shoal.config.server.metrics import metrics_config
from shoal.config.server.settings import Settings
from shoal.config.server.tracing import tracing_of
from shoal.errors import ShoalError
from shoal.scheduler.core.limits import ControlPolicy, Limits
from shoal.scheduler.shell.machine import gpu_rules

logger = logging.getLogger(__name__)

MIN_BUDGET_BYTES: Final = 1 << 20
_ENLARGE: Final = "enlarge /dev/shm (in Docker, with --shm-size)"


def shm_budget_bytes(settings: Settings, free_bytes: int, ram_bytes: int) -> int:
    if settings.shm_budget > free_bytes:
        raise ShoalError(
            f"--shm-budget is {_mib(settings.shm_budget)}, but /dev/shm has only "
            f"{_mib(free_bytes)} free: lower the budget or {_ENLARGE}"
        )
    budget_bytes = settings.shm_budget or min(free_bytes * 4 // 5, ram_bytes // 4)
    hint = "raise --shm-budget" if settings.shm_budget else _ENLARGE
    if budget_bytes < MIN_BUDGET_BYTES:
        raise ShoalError(f"Shoal needs {_mib(MIN_BUDGET_BYTES)} of shared memory: {hint}")
    if budget_bytes // 2 < settings.http_max_input_size:
        logger.warning(
            "the shared-memory budget is %s, so requests with more than %s of tensors will be "
            "refused; for larger ones, %s",
            *(_mib(budget_bytes), _mib(budget_bytes // 2), hint),
        )
    return budget_bytes


def cache_bytes(settings: Settings, budget_bytes: int) -> int:
    most_bytes = budget_bytes // 4
    if settings.cache_bytes() > most_bytes:
        logger.warning(
            "the response cache is limited to %s, a quarter of the shared-memory budget; "
            "for the %s that it asks for, raise --shm-budget or %s",
            *(_mib(most_bytes), _mib(settings.cache_bytes()), _ENLARGE),
        )
    return min(settings.cache_bytes(), most_bytes)


def limits_for(settings: Settings, max_instances: int | None = None) -> Limits:
    try:
        free_bytes = shutil.disk_usage("/dev/shm").free
    except OSError as error:
        raise ShoalError(f"cannot use /dev/shm: {error.strerror}") from error
    budget_bytes = shm_budget_bytes(settings, free_bytes, usable_memory_bytes())
    return Limits(
        shm_budget_bytes=budget_bytes,
        queue_requests=settings.max_queue_size,
        queue_bytes=settings.max_queue_bytes or budget_bytes // 4,
        concurrent_loads=settings.model_load_thread_count,
        max_instances=max_instances,
        drain_ns=int(settings.drain_secs * 1e9),
        exit_timeout_ns=int(settings.exit_timeout_secs * 1e9),
        stall_ns=int(settings.http_read_timeout_secs * 1e9),
        cache_bytes=cache_bytes(settings, budget_bytes),
        cache_secret=secrets.token_bytes(32),
        resources=None if settings.rate_limit == "off" else settings.resource_counts(),
        gpus=gpu_rules(settings),
        metrics=metrics_config(settings.metrics_config),
        tracing=tracing_of(settings, os.environ),
        epoch_ns=time.time_ns() - time.monotonic_ns(),
    )


def policy_for(settings: Settings) -> ControlPolicy:
    return ControlPolicy(
        mode=settings.model_control_mode,
        startup_models=settings.load_model,
        poll_interval_ns=int(settings.repository_poll_secs * 1e9),
        strict_readiness=settings.strict_readiness,
        allow_upload=settings.allow_model_upload,
        agent=bool(settings.agent_port),
    )


def busy_poll_ns(settings: Settings) -> int:
    """With one core, or a quota of one, polling would only take time from the request."""
    return settings.busy_poll_microseconds * 1000 if usable_cores() > 1 else 0


def _mib(size_bytes: int) -> str:
    return f"{size_bytes / 2**20:.1f} MiB"

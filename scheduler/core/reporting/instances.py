"""Describes each instance, for the metrics and for `shoal status`."""

from collections.abc import Iterable

from shoal.ipc.reports.models import InstanceReport, InstanceState
from shoal.scheduler.core.instances.instance import Instance
from shoal.scheduler.core.instances.life import Phase
from shoal.scheduler.core.pools.pool import instances_of
from shoal.scheduler.core.routing.generation import Generation


def describe_instances(generations: Iterable[Generation]) -> list[InstanceReport]:
    """Return a report on each instance. It names the worker by its peer, not yet by its pid."""
    return [
        InstanceReport(
            instance.model,
            instance.version,
            instance.spec.name,
            _state(instance),
            tuple([device.uuid for device in instance.spec.devices]),
            instance.counts.restarts,
            instance.counts.batches,
            instance.counts.rows,
            instance.retiring,
            instance.restarts.device_error or instance.restarts.last_error or "",
            0 if instance.phase is Phase.WAITING else instance.peer,
        )
        for instance in instances_of(generations)
    ]


def _state(instance: Instance) -> InstanceState:
    if instance.serving:
        return InstanceState.IDLE if instance.idle else InstanceState.BUSY
    if instance.phase is Phase.LOADING:
        return InstanceState.LOADING
    if instance.phase is not Phase.WAITING:
        return InstanceState.STOPPING
    if instance.restarts.device_error:
        return InstanceState.QUARANTINED
    return InstanceState.BENCHED if instance.restarts.benched else InstanceState.WAITING

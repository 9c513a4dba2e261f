"""Describes the instances as they stand, for the metrics and for `shoal status`."""

from collections.abc import Iterable
from typing import Final

from shoal.ipc.reports.models import InstanceReport, InstanceState
from shoal.scheduler.core.generation import Generation
from shoal.scheduler.core.instance import Instance, Phase

_STATES: Final = {
    Phase.VACANT: InstanceState.WAITING,
    Phase.LOADING: InstanceState.LOADING,
    Phase.IDLE: InstanceState.IDLE,
    Phase.BUSY: InstanceState.BUSY,
    Phase.FULL: InstanceState.BUSY,
    Phase.STOPPING: InstanceState.STOPPING,
    Phase.KILLED: InstanceState.STOPPING,
}


def describe_instances(generations: Iterable[Generation]) -> list[InstanceReport]:
    return [
        InstanceReport(
            generation.source.name,
            generation.version,
            instance.spec.name,
            _state(instance),
            tuple([device.uuid for device in instance.spec.devices]),
            instance.tally.restarts,
            instance.tally.batches,
            instance.tally.rows,
            instance.retiring,
            instance.bar or instance.last_loss,
            0 if instance.phase is Phase.VACANT else instance.peer,
        )
        for generation in generations
        for instance in generation.instances
    ]


def _state(instance: Instance) -> InstanceState:
    if instance.phase is Phase.VACANT and instance.bar:
        return InstanceState.QUARANTINED
    if instance.phase is Phase.VACANT and instance.crashes.benched:
        return InstanceState.BENCHED
    return _STATES[instance.phase]

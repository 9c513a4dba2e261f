"""The models and devices at a glance, for a line of status."""

from msgspec import Struct

from shoal.scheduler.core.catalog import Catalog
from shoal.scheduler.core.services import Services


class Condition(Struct):
    """Each list has names of models, except the last."""

    draining: bool = False
    ready: list[str] = []
    loading: list[str] = []
    failed: list[str] = []  # Its last load did, though an earlier one may serve on.
    troubled: list[str] = []
    quarantined: list[str] = []


def describe_condition(services: Services, catalog: Catalog) -> Condition:
    condition = Condition(draining="draining" in catalog.unready_reasons())
    for name, model in services.directory.models.items():
        if model.loading:
            condition.loading.append(name)
        elif model.behind or (model.required and not model.serving):
            condition.failed.append(name)
        if any(generation.unavailable_reason for generation in model.serving.values()):
            condition.troubled.append(name)
        elif model.serving:
            condition.ready.append(name)
    devices = services.devices.report().devices
    condition.quarantined = [one.device.uuid for one in devices if one.quarantine]
    return condition

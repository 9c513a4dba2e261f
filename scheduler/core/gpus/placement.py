"""Chooses the devices for all the models of one load, taking account of each other.

`config.placement.assign.place` chooses for one model. This module decides in which order the models
choose, and which of their present devices count as free meanwhile.
"""

from collections.abc import Mapping, Sequence

from shoal.config.devices import DeviceInventory, GpuRules
from shoal.config.model import BrokenModel, ModelSource
from shoal.config.pbtxt.diagnostics import explain
from shoal.config.placement.assign import Neighbours, place, reserves_slices, uuids_of
from shoal.errors import ConfigError

_ScannedModel = ModelSource | BrokenModel


def place_all(
    found: Sequence[_ScannedModel],
    before: Mapping[str, ModelSource],
    inventory: DeviceInventory,
    rules: GpuRules,
) -> dict[str, _ScannedModel]:
    """Return each model of `found` with its devices, or as a `BrokenModel` if none can be found.

    `before` has every model as it is placed now.
    """
    sources = sorted((one for one in found if isinstance(one, ModelSource)), key=_choosing_order)
    before = {name: source for name, source in before.items() if source.on_devices}
    # The models that are placed afresh give up their present devices, for all to choose from. But a
    # model keeps slices that it has reserved, if it still asks for the same.
    moving = {
        one.name
        for one in sources
        if one.name in before and not _keeps_reservation(before[one.name], one)
    }
    while True:
        results = _place_in_order(sources, before, moving, inventory, rules)
        reserved = {
            uuid
            for one in results.values()
            if isinstance(one, ModelSource)
            for uuid in uuids_of(one, reserved=True)
        }
        # A model that finds no new place goes on serving where it is, so its devices were not free
        # after all. If that conflicts with a reservation, choose again without them.
        staying = {
            name
            for name in moving
            if isinstance(results[name], BrokenModel)
            if reserves_slices(before[name]) or reserved.intersection(uuids_of(before[name]))
        }
        if not staying:
            return results
        moving -= staying


def _keeps_reservation(old: ModelSource, new: ModelSource) -> bool:
    return reserves_slices(old) and old.placement_requests == new.placement_requests


def _place_in_order(
    sources: Sequence[ModelSource],
    before: Mapping[str, ModelSource],
    moving: set[str],
    inventory: DeviceInventory,
    rules: GpuRules,
) -> dict[str, _ScannedModel]:
    """Place the models in order. The present devices of the `moving` ones count as free."""
    settled = {name: source for name, source in before.items() if name not in moving}
    named = {
        choice.name
        for one in sources
        for request in one.placement_requests
        for choice in request.slices
    }
    vacated = {uuid for name in moving for uuid in uuids_of(before[name])}
    results: dict[str, _ScannedModel] = {}
    for one in sources:
        settled.pop(one.name, None)
        previous = before.get(one.name)
        try:
            kept = place(one, inventory, rules, Neighbours(settled, named, vacated), previous)
            results[one.name] = kept
        except ConfigError as error:
            results[one.name] = BrokenModel(one.name, explain(error, one.origin))
            kept = previous or one
        if kept.on_devices:
            settled[one.name] = kept
    return results


def _choosing_order(source: ModelSource) -> tuple[bool, bool]:
    """A sort key for the order in which models choose.

    Models that reserve slices go first. Within each of the two groups, a model that asks for every
    slice of a profile, or for no slice in particular, goes last and gets those that the others
    leave.
    """
    choices = [choice for request in source.placement_requests for choice in request.slices]
    takes_all = any(not (choice.count or choice.is_uuid) for choice in choices)
    return not reserves_slices(source), takes_all or not choices

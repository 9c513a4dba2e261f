"""Gives each model that is to be loaded its devices, with regard to the others."""

from collections.abc import Mapping, Sequence

from shoal.config.devices import DeviceInventory, GpuRules
from shoal.config.model import BrokenModel, ModelSource
from shoal.config.pbtxt.diagnostics import explain
from shoal.config.placement.assign import Neighbours, place, reserves_slices, uuids_of
from shoal.errors import ConfigError

_Found = ModelSource | BrokenModel


def place_all(
    found: Sequence[_Found],
    before: Mapping[str, ModelSource],
    inventory: DeviceInventory,
    rules: GpuRules,
) -> dict[str, _Found]:
    """`before` is every model as it is placed now. Those that reserve slices choose first."""
    sources = sorted((one for one in found if isinstance(one, ModelSource)), key=_turn)
    before = {name: source for name, source in before.items() if source.on_devices}
    # These give up their devices for the others to choose from. A reservation that is still
    # wanted is not given up.
    yielding = {
        one.name
        for one in sources
        if (old := before.get(one.name))
        and not (reserves_slices(old) and old.placement_requests == one.placement_requests)
    }
    while True:
        results = _round(sources, before, yielding, inventory, rules)
        reserved = {
            uuid
            for one in results.values()
            if isinstance(one, ModelSource)
            for uuid in uuids_of(one, reserved=True)
        }
        # One that finds no place serves on where it is, so that place was not free after all.
        stranded = {
            name
            for name in yielding
            if isinstance(results[name], BrokenModel)
            if reserves_slices(before[name]) or reserved.intersection(uuids_of(before[name]))
        }
        if not stranded:
            return results
        yielding -= stranded


def _round(
    sources: Sequence[ModelSource],
    before: Mapping[str, ModelSource],
    yielding: set[str],
    inventory: DeviceInventory,
    rules: GpuRules,
) -> dict[str, _Found]:
    settled = {name: source for name, source in before.items() if name not in yielding}
    named = {
        choice.name
        for one in sources
        for request in one.placement_requests
        for choice in request.slices
    }
    vacated = {uuid for name in yielding for uuid in uuids_of(before[name])}
    results: dict[str, _Found] = {}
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


def _turn(source: ModelSource) -> tuple[bool, bool]:
    """Whoever asks for every slice of a profile gets those that the others leave."""
    choices = [choice for request in source.placement_requests for choice in request.slices]
    takes_all = any(not (choice.count or choice.is_uuid) for choice in choices)
    return not reserves_slices(source), takes_all or not choices

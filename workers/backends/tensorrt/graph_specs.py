"""Works out which CUDA graphs a configuration asks for."""

import logging
from collections.abc import Iterator, Sequence
from typing import Final

from msgspec import Struct

from shoal.config.model import ANY_SIZE, Config, Shape
from shoal.errors import ConfigError
from shoal.workers.backends.tensorrt.configuration import unstacked_inputs
from shoal.workers.backends.tensorrt.plan import Plan
from shoal.workers.backends.tensorrt.profiles import (
    OptimizationProfile,
    best_profile,
    explain_no_profile,
)

_log: Final = logging.getLogger(__name__)

_DEFAULT_ROWS: Final = (1, 2, 3, 4, 6, 8, 12, 16)


class GraphSpec(Struct, frozen=True):
    """The input shapes to capture one CUDA graph for."""

    profile: OptimizationProfile
    shapes: dict[str, Shape]
    # A batch with up to this many fewer rows uses the graph too, padded with zeros.
    spare_rows: int = 0


def graph_specs(
    config: Config, plan: Plan, profiles: Sequence[OptimizationProfile]
) -> list[GraphSpec]:
    cuda = config.get("optimization", {}).get("cuda", {})
    if not cuda.get("graphs"):
        return []
    if on_host := [one.name for one in plan.tensors if one.on_host or one.is_shape]:
        _log.warning("no CUDA graph is used: one would freeze the values of %r", on_host[0])
        return []
    if written := cuda.get("graph_spec"):
        return [_from_graph_spec(config, plan, profiles, *each) for each in enumerate(written)]
    specs = list(_defaults(config, profiles))
    if not specs:
        _log.warning("no CUDA graph is used: no profile allows one of the default batch sizes")
    return specs


def _defaults(config: Config, profiles: Sequence[OptimizationProfile]) -> Iterator[GraphSpec]:
    """Yield a graph for each of Triton's default batch sizes, with a profile's optimal dims."""
    maximum, unstacked = config["max_batch_size"], unstacked_inputs(config)
    batcher = config.get("dynamic_batching", config.get("sequence_batching", {}).get("oldest"))
    sizes = _DEFAULT_ROWS if batcher is None else (1, *batcher.get("preferred_batch_size", ()))
    for rows in sorted({maximum, *(size for size in sizes if size <= maximum)}):
        for profile in profiles:
            shapes = {
                name: (rows, *one.optimum[1:]) if rows and name not in unstacked else one.optimum
                for name, one in profile.ranges.items()
            }
            if profile.allows(shapes):
                yield GraphSpec(best_profile(profiles, shapes) or profile, shapes)


def _from_graph_spec(
    config: Config, plan: Plan, profiles: Sequence[OptimizationProfile], index: int, entry: Config
) -> GraphSpec:
    """Check one `graph_spec` of the configuration against the plan, and return its graph."""
    field = ("optimization", "cuda", "graph_spec", index)
    rows, maximum, unstacked = (
        entry["batch_size"],
        config["max_batch_size"],
        unstacked_inputs(config),
    )
    if not min(maximum, 1) <= rows <= maximum:
        hint = f"write one from 1 to {maximum}" if maximum else "write 0, as max_batch_size is"
        raise ConfigError(f"a graph cannot have batch_size {rows}", (*field, "batch_size"), hint)
    given = entry.get("input", {})
    if unknown := sorted(given.keys() - plan.inputs.keys()):
        hint = f"use its inputs: {', '.join(map(repr, plan.inputs))}"
        raise ConfigError(f"the plan has no input {unknown[0]!r}", (*field, "input"), hint)
    shapes = {}
    for name, tensor in plan.inputs.items():
        lead = (rows,) if rows and name not in unstacked else ()
        dims = given[name]["dim"] if name in given else tensor.shape[len(lead) :]
        if ANY_SIZE in dims:
            hint = (
                f'add input {{ key: "{name}" value {{ dim: [...] }} }}, with a size for each axis'
            )
            raise ConfigError(f"a graph needs a fixed shape for input {name!r}", field, hint)
        shapes[name] = (*lead, *dims) if tensor.shape else ()
    if (profile := best_profile(profiles, shapes)) is None:
        raise ConfigError(explain_no_profile(profiles, shapes), field, "change the graph's shapes")

    if (bound := entry.get("graph_lower_bound")) is None:
        return GraphSpec(profile, shapes)
    if not min(maximum, 1) <= bound["batch_size"] <= rows:
        raise ConfigError(
            f"a graph of batch_size {rows} cannot have a lower bound of {bound['batch_size']}",
            (*field, "graph_lower_bound"),
            f"write a batch_size from {min(maximum, 1)} to {rows}",
        )
    if unstacked or config.get("batch_output"):
        _log.warning("graph_lower_bound is ignored: a ragged batch cannot be filled up")
        return GraphSpec(profile, shapes)
    if any(given.get(name) != dims for name, dims in bound.get("input", {}).items()):
        _log.warning("graph_lower_bound applies to batch_size only: other shapes use no graph")
    return GraphSpec(profile, shapes, rows - bound["batch_size"])

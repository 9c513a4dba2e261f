"""An ensemble's steps, tied to the generations that served when the tie was made.

A request keeps the binding that it started with, and the binding keeps those generations.
"""

from collections.abc import Callable, Sequence
from typing import Final

from shoal.config.model import ModelSpec
from shoal.config.traffic import pick
from shoal.scheduler.core.ensembles.plan import NodePlan, plan_for
from shoal.scheduler.core.gates.chain import GateChain
from shoal.scheduler.core.routing.generation import RouteTarget

_MAX_PLANS: Final = 64


Choices = list[dict[RouteTarget, int]]  # For each step, its versions and their weights.


class StepBinding:
    def __init__(
        self,
        spec: ModelSpec,
        choices: Choices,
        build_gates: "Callable[[StepBinding], GateChain]",
        on_unused: Callable[[], None],
    ) -> None:
        self.choices = choices
        self.decoupled = [any(one.decoupled for one in step) for step in choices]
        # Whoever writes a tensor that a cached step reads must hash it.
        hashed = {
            tensor
            for step, targets in zip(spec.steps, choices, strict=True)
            if any(one.generation.hashed for one in targets)
            for tensor in step.inputs.values()
        }
        self.hashes_request = any(tensor.name in hashed for tensor in spec.inputs)
        self.hashes_outputs = [not hashed.isdisjoint(step.outputs.values()) for step in spec.steps]
        self._spec = spec
        self._only = [next(iter(step)) if len(step) == 1 else None for step in choices]
        self._plans: dict[tuple[str, ...], list[NodePlan]] = {}
        self._users = 1  # The ensemble, while this is its binding; requests; outer bindings.
        self._on_unused = on_unused
        for target in self.targets():
            target.acquire()
        self.gates = build_gates(self)  # Its cache must not outlast the steps that filled it.

    def targets(self) -> list[RouteTarget]:
        return [target for step in self.choices for target in step]

    def choose(self, step: int, turn: int) -> RouteTarget:
        return self._only[step] or pick(self.choices[step], turn)

    def plan(self, outputs: Sequence[str] | None) -> list[NodePlan]:
        key = tuple(outputs or ())
        if key not in self._plans:
            if len(self._plans) == _MAX_PLANS:
                self._plans.clear()
            wanted = [one.name for one in self._spec.outputs if not key or one.name in key]
            self._plans[key] = plan_for(self._spec, self.decoupled, wanted)
        return self._plans[key]

    def acquire(self) -> None:
        self._users += 1

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            self.gates.close()
            for target in self.targets():
                target.release()
            self._on_unused()


def same_choices(one: Choices, other: Choices) -> bool:
    def essence(choices: Choices) -> list[list[object]]:
        return [[(t.generation, t.steps, weight) for t, weight in s.items()] for s in choices]

    return essence(one) == essence(other)

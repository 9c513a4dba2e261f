"""A base class for backends whose library runs a batch as one set of NumPy arrays."""

from abc import abstractmethod
from collections.abc import Sequence

from shoal.config.model import ModelSpec
from shoal.workers.backends.interface import Backend, Request, Response
from shoal.workers.backends.joining import Joiner, Tensors, model_dims


class JoinedBackend(Backend):
    """Implements `execute` by joining the requests, calling `run`, and splitting its outputs.

    A subclass implements `run`. If it overrides `initialize`, it must call this one too.
    """

    def initialize(self, spec: ModelSpec) -> None:
        self._joiner = Joiner(spec)
        dims = {each.name: model_dims(each) for each in spec.outputs}
        if spec.sequences:
            dims |= {state.output_name: state.dims for state in spec.sequences.states}
        # A configuration cannot describe a scalar, so clients see one with dims such as [1].
        self._scalar_dims = {
            name: each for name, each in dims.items() if set(each) == {1} if not spec.max_batch_size
        }

    @abstractmethod
    def run(self, inputs: Tensors, wanted: Sequence[str]) -> Tensors:
        """Compute the `wanted` outputs, as arrays that no later run changes."""

    def execute(self, requests: Sequence[Request]) -> Sequence[Response]:
        if self._joiner.joins_all:
            return self._run_joined(requests)
        responses: dict[int, Response] = {}
        for group in self._joiner.groups(requests):
            answers = self._run_joined([requests[index] for index in group])
            responses.update(zip(group, answers, strict=True))
        return [responses[index] for index in range(len(requests))]

    def _run_joined(self, requests: Sequence[Request]) -> list[Response]:
        wanted = list(dict.fromkeys(name for request in requests for name in request.outputs))
        inputs = self._joiner.join([request.inputs for request in requests])
        # The not-ready requests that fill a sequence batch's empty slots want no outputs.
        outputs = self.run(inputs, wanted) if wanted else {}
        for name, dims in self._scalar_dims.items():
            if name in outputs and outputs[name].ndim == 0:
                outputs[name] = outputs[name].reshape(dims)
        return self._joiner.split(outputs, requests)

"""Computes the responses that a request must get, with no queues, memory or time.

A tensor's value is the text that it is filled with. Each is a digest of all that led to it, so a
response that is right has been through the right steps, with the right inputs, in the right order.
"""

import zlib
from collections import defaultdict

from msgspec import Struct

from tests.simulator.pipelines.repository import Kind

_MAX_RUNS = 100


class TooMuchWorkError(Exception):
    """The request would need more than `_MAX_RUNS` runs, which is too slow to simulate."""


class Work(Struct, frozen=True):
    """One run of one model for a request."""

    model: str
    depth: int  # How many calls deep it is.
    x: str  # The values of its two inputs. `w` is optional.
    w: str | None

    def stamp(self, topic, ingredient):
        """The text that fills this run's outputs.

        `ingredient` is the response's index in a stream, or the values that a call returned.
        """
        return f"{topic}:{zlib.crc32(repr((self, ingredient)).encode())}"


class Oracle:
    """Runs one request through the repository's models. `responses` has the result."""

    def __init__(self, request, folders):
        # For each `Work`, one entry for each time that it runs: the version named, or None.
        self.runs = defaultdict(list)
        self.models = set()  # The models that must be loaded, whether or not they run.
        self.uneven = False  # Whether the request pairs up streams of different lengths.
        self._request = request
        self._folders = folders
        self._runs_left = _MAX_RUNS
        inputs = {name: f"{request.input_stamp} {name}" for name in request.inputs}
        outputs = request.outputs or "yz"
        self.responses = self._responses_of(request.model, request.version, inputs, outputs, 0)

    def _responses_of(self, model, version, inputs, outputs, depth):
        """Return the responses of one model or ensemble, each as values by output name."""
        folder, request = self._folders[model], self._request
        self._add_needed_models(folder)
        if folder.kind is Kind.ENSEMBLE:
            return self._ensemble(folder, inputs, outputs, depth)
        self._runs_left -= 1
        if self._runs_left < 0:
            raise TooMuchWorkError
        work = Work(model, depth, inputs["x"], inputs.get("w"))
        self.runs[work].append(version)
        ingredients = range(request.lengths[model]) if folder.decoupled else [[]]
        if callee := request.callee(work):
            passed = {"x": f"{work.stamp(request.topic, 'call')} x"}
            ingredients = [
                [one["y"] for one in self._responses_of(callee, None, passed, "y", depth + 1)]
            ]
        stamps = [work.stamp(request.topic, ingredient) for ingredient in ingredients]
        return [{name: f"{stamp} {name}" for name in outputs} for stamp in stamps]

    def _ensemble(self, folder, inputs, outputs, depth):
        producers = {
            tensor: (index, name)
            for index, step in enumerate(folder.steps)
            for name, tensor in step.outputs.items()
        }
        results = {}  # For each step: its responses, and whether they are a stream.

        def run(index):
            if index not in results:
                step = folder.steps[index]
                inputs_of_runs, streamed = gather(step.inputs)
                read = sorted(name for one, name in needed if one == index)
                answers = [
                    self._responses_of(step.model, step.version, one, read, depth)
                    for one in inputs_of_runs
                ]
                streamed = streamed or self._folders[step.model].decoupled
                results[index] = [one for answer in answers for one in answer], streamed
            return results[index]

        def gather(mapping):
            """Return the inputs of each run of a step, and whether a stream feeds it."""
            fixed, streams = {}, {}
            for name, tensor in mapping.items():
                if tensor in producers:
                    index, output = producers[tensor]
                    responses, streamed = run(index)
                    if streamed:
                        streams[name] = [response[output] for response in responses]
                    else:
                        fixed[name] = responses[0][output]
                elif tensor in inputs:
                    fixed[name] = inputs[tensor]
            self.uneven |= len({len(stream) for stream in streams.values()}) > 1
            rows = zip(*streams.values(), strict=False) if streams else [()]
            return [fixed | dict(zip(streams, row, strict=True)) for row in rows], bool(streams)

        needed = [producers[name] for name in outputs]
        for index, _ in needed:  # The loop appends to the list.
            read = folder.steps[index].inputs.values()
            needed += [producers[one] for one in read if one in producers]
        return gather({name: name for name in outputs})[0]

    def _add_needed_models(self, folder):
        self.models.add(folder.name)
        for step in folder.steps:
            self._add_needed_models(self._folders[step.model])

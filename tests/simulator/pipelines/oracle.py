"""What a request must come to, worked out directly: no queue, no memory, and no time.

A tensor's value is the text that it is filled with. Each is a digest of all that led to it, so a
response that is right has been through the right steps, with the right inputs, in the right order.
"""

import zlib
from collections import defaultdict

from msgspec import Struct

from tests.simulator.pipelines.repository import Kind

_MAX_RUNS = 100


class TooMuchWorkError(Exception):
    pass


class Work(Struct, frozen=True):
    """One run of one model for a request."""

    model: str
    depth: int  # How many calls deep it is.
    x: str
    w: str | None

    def stamp(self, topic, ingredient):
        """`ingredient` is the place in a stream, or what a call returned."""
        return f"{topic}:{zlib.crc32(repr((self, ingredient)).encode())}"


class Oracle:
    def __init__(self, request, folders):
        self.runs = defaultdict(list)  # For each piece of work, the version that each run names.
        self.models = set()  # All that must be loaded, whether or not they run.
        self.uneven = False  # Whether it pairs up streams of different lengths.
        self._request = request
        self._folders = folders
        self._budget = _MAX_RUNS
        inputs = {name: f"{request.input_stamp} {name}" for name in request.inputs}
        outputs = request.outputs or "yz"
        self.responses = self._ask(request.model, request.version, inputs, outputs, 0)

    def _ask(self, model, version, inputs, outputs, depth):
        folder, request = self._folders[model], self._request
        self._needs(folder)
        if folder.kind is Kind.ENSEMBLE:
            return self._ensemble(folder, inputs, outputs, depth)
        self._budget -= 1
        if self._budget < 0:
            raise TooMuchWorkError
        work = Work(model, depth, inputs["x"], inputs.get("w"))
        self.runs[work].append(version)
        ingredients = range(request.lengths[model]) if folder.decoupled else [[]]
        if callee := request.callee(work):
            passed = {"x": f"{work.stamp(request.topic, 'call')} x"}
            ingredients = [[one["y"] for one in self._ask(callee, None, passed, "y", depth + 1)]]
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
                unconsumed_runs, streamed = gather(step.inputs)
                read = sorted(name for one, name in needed if one == index)
                answers = [
                    self._ask(step.model, step.version, one, read, depth) for one in unconsumed_runs
                ]
                streamed = streamed or self._folders[step.model].decoupled
                results[index] = [one for answer in answers for one in answer], streamed
            return results[index]

        def gather(mapping):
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
        for index, _ in needed:  # Grows as it goes.
            read = folder.steps[index].inputs.values()
            needed += [producers[one] for one in read if one in producers]
        return gather({name: name for name in outputs})[0]

    def _needs(self, folder):
        self.models.add(folder.name)
        for step in folder.steps:
            self._needs(self._folders[step.model])

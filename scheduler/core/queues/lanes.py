"""Decides which requests can share a batch. Those that can have the same *lane*.

Requests must have the same inputs, with the same shapes apart from the batch dimension. There are
two exceptions. The shape of a ragged input does not matter. And if the model pads its inputs, their
lengths need only lie in the same *bucket*, a range of similar lengths.
"""

from bisect import bisect_left
from collections.abc import Hashable, Iterable
from typing import Final

from shoal.config.model import ANY_SIZE, ModelSpec
from shoal.ipc.reports.models import Statistics
from shoal.scheduler.core.requests.job import Job

_NARROWEST_BUCKET: Final = 8


class Lanes:
    """Works out the lanes of one model's jobs. It keeps no jobs itself."""

    def __init__(self, spec: ModelSpec) -> None:
        # Whether the model's requests can differ in lane at all.
        self.has_several = any(
            tensor.optional or (ANY_SIZE in tensor.dims and not tensor.ragged)
            for tensor in spec.inputs
        )
        self.padding = spec.padding
        trimmed = spec.padding.trimmed if spec.padding else ()
        # Whether any output keeps its padding, so that its length depends on the rest of the batch.
        self._shows_padding = any(tensor.name not in trimmed for tensor in spec.outputs)
        self._ragged = frozenset(tensor.name for tensor in spec.inputs if tensor.ragged)
        self._max_rows = spec.max_batch_size if spec.batching else 0

    def of(self, job: Job) -> Hashable:
        """Return a value that is equal for two jobs if their inputs can be put in one batch."""
        if not self.has_several:
            return None
        padding, shapes = self.padding, []
        if padding is not None and job.piece and self._shows_padding:
            # A piece of a split request is not padded, since outputs of different lengths could not
            # be joined again.
            padding = None
        for tensor in job.infer.inputs:
            shape = () if tensor.name in self._ragged else tensor.shape[1:]
            if padding is not None and tensor.name in padding.values:
                shape = shape[: padding.axis - 1] + shape[padding.axis :]
            shapes.append((tensor.name, shape))
        if padding is None:
            return frozenset(shapes)
        return frozenset(shapes), bucket_of(self._length(job), padding.bounds)

    def first_batch(self, jobs: Iterable[Job]) -> list[Job]:
        """Return the first of these jobs, with as many of the others as can share its batch."""
        room = self._max_rows
        batch: list[Job] = []
        lane: Hashable = None
        for job in jobs:
            key = self.of(job), job.route_key
            if not batch or (key == lane and job.infer.rows <= room):
                batch.append(job)
                lane, room = key, room - job.infer.rows
            if room <= 0:
                break
        return batch

    def count_padding(self, batch: list[Job], statistics: Statistics) -> None:
        """Add to the statistics how many positions of the batch are input, and how many padding."""
        sizes = [(self._length(job), job.infer.rows) for job in batch]
        longest = max(sizes)[0]
        for length, rows in sizes:
            statistics.given_positions += length * rows
            statistics.padding_positions += (longest - length) * rows

    def _length(self, job: Job) -> int:
        """The length of the job's longest padded input."""
        assert self.padding is not None
        axis, padded = self.padding.axis, self.padding.values
        return max([tensor.shape[axis] for tensor in job.infer.inputs if tensor.name in padded])


def bucket_of(length: int, bounds: tuple[int, ...] = ()) -> int:
    """Return the longest length in the bucket that `length` falls in.

    `bounds` are the buckets that the model has configured. Beyond them there are four buckets to
    each doubling, none narrower than 8. So a request is padded by at most 7 positions, or by less
    than a quarter of its length.
    """
    if (index := bisect_left(bounds, length)) < len(bounds):
        return bounds[index]
    width = max(_NARROWEST_BUCKET, 1 << max((length - 1).bit_length() - 3, 0))
    return -(-length // width) * width

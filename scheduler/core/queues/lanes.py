"""Which requests can share a batch. Each such kind waits in a *lane* of its own.

They must have the same inputs with the same shapes, but for ragged inputs, and for padded ones,
whose lengths need only lie in the same bucket.
"""

from bisect import bisect_left
from collections.abc import Hashable, Iterable
from typing import Final

from shoal.config.model import ANY_SIZE, ModelSpec
from shoal.ipc.reports.models import Statistics
from shoal.scheduler.core.requests.job import Job

_NARROWEST_BUCKET: Final = 8


class Lanes:
    def __init__(self, spec: ModelSpec) -> None:
        self.many = any(
            tensor.optional or (ANY_SIZE in tensor.dims and not tensor.ragged)
            for tensor in spec.inputs
        )
        self.padding = spec.padding
        trimmed = spec.padding.trimmed if spec.padding else ()
        self._shows_padding = any(tensor.name not in trimmed for tensor in spec.outputs)
        self._ragged = frozenset(tensor.name for tensor in spec.inputs if tensor.ragged)
        self._max_rows = spec.max_batch_size if spec.batching else 0

    def of(self, job: Job) -> Hashable:
        if not self.many:
            return None
        padding, shapes = self.padding, []
        if padding is not None and job.piece and self._shows_padding:
            padding = None  # Outputs of different lengths could not be rejoined.
        for tensor in job.infer.inputs:
            shape = () if tensor.name in self._ragged else tensor.shape[1:]
            if padding is not None and tensor.name in padding.values:
                shape = shape[: padding.axis - 1] + shape[padding.axis :]
            shapes.append((tensor.name, shape))
        if padding is None:
            return frozenset(shapes)
        return frozenset(shapes), bucket_of(self._length(job), padding.bounds)

    def first_batch(self, jobs: Iterable[Job]) -> list[Job]:
        """The first of these jobs, and those that can run with it."""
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
        sizes = [(self._length(job), job.infer.rows) for job in batch]
        longest = max(sizes)[0]
        for length, rows in sizes:
            statistics.given_positions += length * rows
            statistics.padding_positions += (longest - length) * rows

    def _length(self, job: Job) -> int:
        assert self.padding is not None
        axis, padded = self.padding.axis, self.padding.values
        return max([tensor.shape[axis] for tensor in job.infer.inputs if tensor.name in padded])


def bucket_of(length: int, bounds: tuple[int, ...] = ()) -> int:
    """The longest length in its bucket.

    Beyond the given bounds there are four buckets to each doubling, none narrower than 8: a request
    is padded by at most 7 positions, or by less than a quarter of its length.
    """
    if (index := bisect_left(bounds, length)) < len(bounds):
        return bounds[index]
    width = max(_NARROWEST_BUCKET, 1 << max((length - 1).bit_length() - 3, 0))
    return -(-length // width) * width

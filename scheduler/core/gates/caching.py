"""`response_cache`: answers a request that was answered before, and keeps new answers."""

from collections.abc import Hashable
from hashlib import sha256

import msgspec
from msgspec import Struct

from shoal.ipc.messages.inference import Infer, Reply
from shoal.scheduler.core.cache import Shelf
from shoal.scheduler.core.gates.gate import Gate, Site
from shoal.scheduler.core.job import Client, Entrance, Job


class _Keeper(Struct):
    """Stands in for the client of a request that missed."""

    client: Client
    shelf: Shelf
    epoch: int
    key: bytes

    def deliver(self, job: Job, reply: Reply) -> None:
        # A model may cut its work short for a request that was cancelled.
        if reply.failure is None and not job.cancelled and self.epoch == self.shelf.epoch:
            self.shelf.put(self.key, reply)
        self.client.deliver(job, reply)


class Caching(Gate):
    def __init__(self, inner: Entrance, site: Site, shelf: Shelf) -> None:
        super().__init__(inner, site)
        self._shelf = shelf
        self._all_outputs = [tensor.name for tensor in site.spec.outputs]

    def submit(self, job: Job, alone: bool = False) -> None:
        infer, site = job.infer, self._site
        wanted = infer.outputs or self._all_outputs
        choices = self._choices(job)
        if choices is not None and (key := _key(infer, wanted, choices)):
            if kept := self._shelf.get(key, with_digests=infer.hashes_outputs):
                reply = Reply(infer.id, list(kept.outputs), kept.version, None, kept.parameters)
                site.answers.hit(job, reply)
                site.services.ledger.discard(infer.inputs)
                return
            site.answers.count_miss(job)
            job.client = _Keeper(job.client, self._shelf, self._shelf.epoch, key)
        self._inner.submit(job, alone)

    def _choices(self, job: Job) -> tuple[Hashable, ...] | None:
        """Which canaries its answer would come from. None if from other than the latest routes."""
        site, tables = self._site, self._site.services.tables
        if not site.services.ties.reach(site.model):
            return ()
        site.bind(job)
        if job.table is not tables.current and site.services.ties.may_call(site.model):
            return None
        return tables.canary_choices(job, site.model)


def _key(infer: Infer, wanted: list[str], choices: tuple[Hashable, ...]) -> bytes:
    """Empty for a request that cannot be cached: one of a sequence, or one without digests."""
    details = infer.details
    if (details and details.correlation_id) or not all(tensor.digest for tensor in infer.inputs):
        return b""
    inputs = sorted((one.name, one.datatype, one.shape, one.digest) for one in infer.inputs)
    parameters = (details.parameters if details else None) or {}
    # Encoded, and not a tuple, because to Python 1, 1.0 and True are equal.
    text = msgspec.msgpack.encode((inputs, sorted(wanted), parameters, choices), order="sorted")
    return sha256(text).digest()

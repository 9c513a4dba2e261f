"""The values of the metrics that models define, which outlast any one worker.

As in Prometheus, a *family* is a metric's name and kind, and a *series* is one set of labels within
it. A name and its labels mean the same series throughout the server, whichever model declares them.
Each model version that declares a series has a *claim* on it, and the series is removed when the
last of those versions is unloaded.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Collection
from itertools import islice, pairwise
from typing import Final

from msgspec import Struct

from shoal.config.model import ModelSource
from shoal.config.sections.platforms import ENGINES
from shoal.errors import ShoalError, quote
from shoal.ipc.messages.base import Failure
from shoal.ipc.messages.commands import Answer, FamilyReply
from shoal.ipc.messages.workers import DeclareMetric
from shoal.ipc.reports.metrics import Family, Labels, MetricKind, MetricUpdate, Series

MAX_FAMILIES: Final = 1000  # For each model version.
MAX_SAMPLES: Final = 20_000  # For each model version. A sample is one line of a scrape.
MAX_BUCKETS: Final = 256
MAX_NAME_CHARACTERS: Final = 200
MAX_TEXT_BYTES: Final = 1024  # For a description, and for all the labels of a series.

_NAME: Final = re.compile(rf"[a-zA-Z_:][a-zA-Z0-9_:]{{0,{MAX_NAME_CHARACTERS - 1}}}")
_LABEL_NAME: Final = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")
_RESERVED_PREFIX: Final = re.compile(
    r"shoal_|nv_(inference|cache|cpu|gpu|energy|model_load|pinned_memory)_"
)
_HISTOGRAM_SUFFIXES: Final = ("_bucket", "_count", "_sum")


class _VersionClaims(Struct):
    """The families and series that one model version has declared."""

    families: dict[str, set[Labels]] = {}
    samples: int = 0  # How many lines those series add to a scrape.


class CustomMetrics:
    """Checks the metrics that workers declare, and adds up the updates that they send."""

    def __init__(self) -> None:
        self._families: dict[str, Family] = {}  # By name. Their series are kept in `_series`.
        self._series: dict[str, dict[Labels, Series]] = {}
        self._claims: dict[str, dict[int, _VersionClaims]] = {}  # By model and version.

    def declare(self, model: str, version: int, declared: Family, is_own: bool = False) -> Family:
        """Claim a family and some of its series, and return them with their present values.

        If they exist already, the first declaration's description and buckets stay. `is_own` is for
        a worker that runs only the server's code, and so may use the server's prefixes. Raises
        `ShoalError` if the declaration is invalid or over a limit.
        """
        claims = self._claims.setdefault(model, {}).setdefault(version, _VersionClaims())
        try:
            if not is_own:
                _check_prefix(declared)
            self._claim_family(declared, claims)
            series = [self._claim_series(declared, one, claims) for one in declared.series]
        except ShoalError as error:
            message = f"metric {quote(declared.name)} {error.message}"
            raise ShoalError(message) from None
        return self._family_with(declared.name, series)

    def answer(self, source: ModelSource, version: int, message: DeclareMetric) -> Answer:
        """Carry out a declaration from a worker of this model, and return the answer to send it."""
        is_engine = source.backend in ENGINES and not source.backend_file
        try:
            family = self.declare(source.name, version, message.family, is_engine)
        except ShoalError as error:
            return Answer(message.id, Failure.of(error))
        return Answer(message.id, FamilyReply(family))

    def update(self, updates: list[MetricUpdate]) -> None:
        for update in updates:
            if series := self._series.get(update.name, {}).get(update.labels):
                series.value = update.amount if update.replaces else series.value + update.amount
                for bucket, count in update.counts.items():
                    series.counts[bucket] += count

    def keep_only(self, model: str, versions: Collection[int]) -> None:
        """Drop the claims of the model's other versions, whose workers have all exited."""
        by_version = self._claims.get(model, {})
        for version in [one for one in by_version if one not in versions]:
            self._release(by_version.pop(version))

    def snapshot(self) -> list[Family]:
        return [
            self._family_with(name, list(self._series[name].values()))
            for name in sorted(self._series)
        ]

    @property
    def empty(self) -> bool:
        return not self._series

    def excerpt(
        self, first: str, skipped: int, samples: int
    ) -> tuple[list[Family], tuple[str, int] | None]:
        """Return one page of a scrape, of about `samples` lines.

        The page starts at the family named `first`, after `skipped` of its series. The second
        result is the `first` and `skipped` of the next page, or None if this page is the last.
        """
        families, names = [], sorted(self._series)
        for name in names[bisect_left(names, first) :]:
            families.append(family := self._family_with(name, []))
            start = skipped if name == first else 0
            for series in islice(self._series[name].values(), start, None):
                if samples <= 0:
                    return families, (name, start + len(family.series))
                family.series.append(series)
                samples -= len(series.bounds) + 1
        return families, None

    def _family_with(self, name: str, series: list[Series]) -> Family:
        family = self._families[name]
        return Family(name, family.kind, family.description, series)

    def _claim_family(self, declared: Family, claims: _VersionClaims) -> None:
        name = declared.name
        if name not in claims.families and len(claims.families) >= MAX_FAMILIES:
            raise ShoalError(f"is one too many: a model version may have {MAX_FAMILIES} families")
        if (family := self._families.get(name)) is None:
            _check_family(declared)
            self._check_name_clash(declared)
            self._families[name] = Family(name, declared.kind, declared.description)
            self._series[name] = {}
        elif family.kind is not declared.kind:
            raise ShoalError(
                f"is already a {family.kind.name.lower()}; "
                "choose another name, or first unload the models that use it"
            )
        claims.families.setdefault(name, set())

    def _check_name_clash(self, declared: Family) -> None:
        """Refuse a family whose lines would clash with another's, as `x_sum` with histogram `x`."""
        names = _names(declared)
        for candidate in (*names, declared.name.rpartition("_")[0]):
            other = self._families.get(candidate)
            if other is not None and not set(names).isdisjoint(_names(other)):
                raise ShoalError(f"clashes with the {other.kind.name.lower()} {other.name!r}")

    def _claim_series(self, family: Family, declared: Series, claims: _VersionClaims) -> Series:
        _check_labels(declared.labels, family.kind)
        _check_bounds(declared.bounds, family.kind)
        fresh = Series(declared.labels, declared.bounds, counts=[0] * len(declared.bounds))
        series = self._series[family.name].get(declared.labels, fresh)
        claimed = claims.families[family.name]
        if declared.labels not in claimed:
            samples = len(series.bounds) + 2 if series.bounds else 1
            if claims.samples + samples > MAX_SAMPLES:
                raise ShoalError(
                    f"cannot have another series: a model version may have {MAX_SAMPLES} samples; "
                    "use labels with fewer values"
                )
            claims.samples += samples
            claimed.add(declared.labels)
            self._series[family.name][declared.labels] = series
        return series

    def _release(self, gone: _VersionClaims) -> None:
        """Remove the series and families of `gone` that no other model version claims."""
        others = [one for versions in self._claims.values() for one in versions.values()]
        for name, labels in gone.families.items():
            claimed_by_others = [other.families[name] for other in others if name in other.families]
            if claimed_by_others:
                for unclaimed in labels.difference(*claimed_by_others):
                    del self._series[name][unclaimed]
            else:
                del self._families[name], self._series[name]


def _names(family: Family) -> list[str]:
    """The family's name, and the names of any further lines that it has in a scrape."""
    suffixes = _HISTOGRAM_SUFFIXES if family.kind is MetricKind.HISTOGRAM else ()
    return [family.name + suffix for suffix in ("", *suffixes)]


def _check_prefix(family: Family) -> None:
    for name in _names(family):
        if prefix := _RESERVED_PREFIX.match(name):
            raise ShoalError(f"clashes with the server's own, which start with {prefix[0]!r}")


def _check_family(family: Family) -> None:
    if not _NAME.fullmatch(family.name):
        raise ShoalError(
            f"has a bad name: use up to {MAX_NAME_CHARACTERS} letters, digits, '_' and ':', "
            "and no digit first"
        )
    if len(family.description.encode()) > MAX_TEXT_BYTES:
        raise ShoalError(f"has a description of more than {MAX_TEXT_BYTES} bytes")


def _check_labels(labels: Labels, kind: MetricKind) -> None:
    if sum(len(name.encode()) + len(value.encode()) for name, value in labels) > MAX_TEXT_BYTES:
        raise ShoalError(f"has labels of more than {MAX_TEXT_BYTES} bytes")
    for name, _ in labels:
        if not _LABEL_NAME.fullmatch(name):
            raise ShoalError(
                f"has the bad label {quote(name)}: use letters, digits and '_', "
                "and neither a digit nor '__' first"
            )
        if name == "le" and kind is MetricKind.HISTOGRAM:
            raise ShoalError("cannot have the label 'le', which names a histogram's buckets")


def _check_bounds(bounds: tuple[float, ...], kind: MetricKind) -> None:
    if kind is not MetricKind.HISTOGRAM:
        if bounds:
            raise ShoalError(f"is a {kind.name.lower()}, and only a histogram has buckets")
    elif not bounds:
        raise ShoalError("is a histogram, and needs buckets")
    elif len(bounds) > MAX_BUCKETS + 1:  # The bucket for infinity does not count.
        raise ShoalError(f"has more than {MAX_BUCKETS} buckets")
    elif not all(low < high for low, high in pairwise((-math.inf, *bounds))):
        raise ShoalError("needs buckets whose bounds rise strictly")

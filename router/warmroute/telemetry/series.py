"""Metrics as plain data, cheap to update and independent of where they are sent."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Labels = dict[str, str]
Samples = Iterable[tuple[float, Labels]]
Key = tuple[str | int, ...]

# Labels come from the configuration and the workers, but adapters and tenants come and go.
MAX_SERIES = 2000
_OVERFLOW = "other"


class Numbers(NamedTuple):
    """A copy of a counter or gauge, which any thread may read."""

    name: str
    text: str
    samples: list[tuple[float, Labels]]
    gauge: bool = False


class Distribution(NamedTuple):
    """A copy of a histogram of seconds. Each sample is its bucket counts, sum and labels."""

    name: str
    text: str
    bounds: Sequence[float]
    samples: list[tuple[list[int], float, Labels]]


Family = Numbers | Distribution


class _Series:
    __slots__ = ("counts", "total")

    def __init__(self, buckets: int) -> None:
        self.counts = [0] * buckets
        self.total = 0.0


class Counter:
    def __init__(self, name: str, text: str, labels: Sequence[str]) -> None:
        self._name = name
        self._text = text
        self._labels = labels
        self._series: dict[Key, _Series] = {}

    def add(self, key: Key, amount: float = 1) -> None:
        (self._series.get(key) or self._open(key, 0)).total += amount

    def read(self) -> Family:
        samples = [(series.total, labels) for series, labels in self._labelled()]
        return Numbers(self._name, self._text, samples)

    def _open(self, key: Key, buckets: int) -> _Series:
        if len(self._series) >= MAX_SERIES:
            key = (_OVERFLOW,) * len(key)
        return self._series.setdefault(key, _Series(buckets))

    def _labelled(self) -> Iterable[tuple[_Series, Labels]]:
        for key, series in self._series.items():
            yield series, dict(zip(self._labels, map(str, key), strict=True))


class Histogram(Counter):
    def __init__(
        self, name: str, text: str, labels: Sequence[str], bounds: Sequence[float]
    ) -> None:
        super().__init__(name, text, labels)
        self._bounds = bounds

    def add(self, key: Key, amount: float = 1) -> None:
        series = self._series.get(key) or self._open(key, len(self._bounds) + 1)
        series.counts[bisect_left(self._bounds, amount)] += 1
        series.total += amount

    def read(self) -> Family:
        samples = [(list(each.counts), each.total, labels) for each, labels in self._labelled()]
        return Distribution(self._name, self._text, self._bounds, samples)

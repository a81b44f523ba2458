"""The children's figures as one router's. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from typing import NamedTuple

from warmroute.api import Body
from warmroute.proxy.tally import TokenTally
from warmroute.telemetry.series import Distribution, Family, Numbers

# Other gauges describe the fleet, which each child sees whole.
_SUMMED_GAUGES = ("warmroute_worker_in_flight", "warmroute_held_requests")
# Each child counts the same events.
_SHARED_COUNTERS = ("warmroute_kv_events",)
_SUMMED_FIELDS = ("in_flight", *(field.name for field in fields(TokenTally)))
_WORST_FIRST = ("down", "suspect", "up")

# A family's name and a sample's labels.
_Series = tuple[str, tuple[tuple[str, str], ...]]
# One number, or a histogram's counts and then its sum.
_Values = Sequence[float]


class Reading(NamedTuple):
    # Changes when another child takes the seat, and so counts from zero.
    pid: int
    numbers: list[Numbers]
    distributions: list[Distribution]


class Totals:
    """Counters never fall when a child ends or is slow: Prometheus would take that for a
    restart, and count all that the others have done again."""

    def __init__(self) -> None:
        self._families: dict[str, Family] = {}
        # By seat.
        self._last: dict[int, tuple[int, dict[_Series, _Values]]] = {}
        self._counted: defaultdict[_Series, dict[int, _Values]] = defaultdict(dict)

    def add_up(self, readings: Mapping[int, Reading]) -> list[Family]:
        """`readings` has the seats that answered."""
        gauges: defaultdict[_Series, list[_Values]] = defaultdict(list)
        for seat, reading in readings.items():
            counts = {}
            families: list[Family] = [*reading.numbers, *reading.distributions]
            for family in families:
                self._families[family.name] = family
                for series, values in _samples(family):
                    if isinstance(family, Numbers) and family.gauge:
                        gauges[series].append(values)
                    else:
                        counts[series] = values
            self._count(seat, reading.pid, counts)
        if readings:
            self._keep_only({dict(labels).get("worker") for _, labels in gauges})
        return self._joined([*gauges.items(), *((s, c.values()) for s, c in self._counted.items())])

    def _count(self, seat: int, pid: int, counts: dict[_Series, _Values]) -> None:
        last_pid, last = self._last.get(seat, (pid, {}))
        self._last[seat] = pid, counts
        for series, now in counts.items():
            zeros = [0] * len(now)
            before = last.get(series, zeros) if pid == last_pid else zeros
            if now[-1] < before[-1]:
                before = zeros
            total = self._counted[series].get(seat, zeros)
            self._counted[series][seat] = [
                sum_ - old + new for sum_, old, new in zip(total, before, now, strict=True)
            ]

    def _keep_only(self, workers: set[str | None]) -> None:
        for series in list(self._counted):
            if dict(series[1]).get("worker") not in {None} | workers:
                del self._counted[series]

    def _joined(self, parts: Iterable[tuple[_Series, Iterable[_Values]]]) -> list[Family]:
        families = {name: family._replace(samples=[]) for name, family in self._families.items()}
        for (name, labels), values in parts:
            family = families[name]
            *counts, total = map(_rule(family), zip(*values, strict=True))
            if isinstance(family, Numbers):
                family.samples.append((total, dict(labels)))
            else:
                family.samples.append(([*map(int, counts)], total, dict(labels)))
        return list(families.values())


def _samples(family: Family) -> Iterator[tuple[_Series, _Values]]:
    if isinstance(family, Numbers):
        for value, labels in family.samples:
            yield (family.name, tuple(labels.items())), [value]
    else:
        for counts, total, labels in family.samples:
            yield (family.name, tuple(labels.items())), [*counts, total]


def _rule(family: Family) -> Callable[[Iterable[float]], float]:
    if isinstance(family, Numbers) and family.gauge and family.name not in _SUMMED_GAUGES:
        return min if family.name.endswith("_up") else max
    return max if family.name in _SHARED_COUNTERS else sum


def join_workers(answers: Sequence[Body]) -> Body:
    """Of `/api/workers`. Where children differ on a worker or a source, the worst is shown."""
    workers = [
        min(views, key=lambda view: _WORST_FIRST.index(view["health"]))
        | {name: sum(view[name] for view in views) for name in _SUMMED_FIELDS}
        | {"draining": all(view["draining"] for view in views)}
        for views in _grouped(answers, "workers", "id")
    ]
    sources = _grouped(answers, "discovery", "source")
    return {
        "workers": workers,
        "held_requests": sum(answer["held_requests"] for answer in answers),
        "discovery": [min(views, key=lambda view: not view["problem"]) for views in sources],
    }


def join_tokenizers(answers: Sequence[Body]) -> Body:
    tokenizers = [
        views[0] | {"counts": summed(view["counts"] for view in views)}
        for views in _grouped(answers, "tokenizers", "model")
    ]
    return {"tokenizers": tokenizers}


def summed(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for each in counts:
        total.update(each)
    return dict(total)


def _grouped(answers: Sequence[Body], field: str, key: str) -> Iterable[list[Body]]:
    groups: defaultdict[str, list[Body]] = defaultdict(list)
    for answer in answers:
        for item in answer[field]:
            groups[item[key]].append(item)
    return groups.values()

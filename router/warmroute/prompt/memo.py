"""What one turn leaves for the next, so that each step does only the new work.

Every note holds the inputs that it was made from, and its reader checks them. So a memo from any
request is safe to use, and the parser's part is only to find a useful one. It also hands over the
very objects that it parsed before, which makes those checks cheap.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from operator import is_not
from typing import Any, NamedTuple

from msgspec import Struct


@dataclass(slots=True)
class Memo:
    # Turns can overlap, so each has its own dict, and a note is never changed once it is in there.
    notes: dict[Hashable, Any] = field(default_factory=dict)


def same(first: Any, second: Any) -> bool:
    """Stricter than `==`, since a template can tell 1 from true, and sees the order of keys."""
    if first is second:
        return True
    if (kind := type(first)) is not type(second):
        return False
    if kind is dict:
        return list(first) == list(second) and all(map(same, first.values(), second.values()))
    if kind is list or kind is tuple:
        return len(first) == len(second) == shared_items(first, second)
    return bool(repr(first) == repr(second) if kind is float else first == second)


def shared_items(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the common prefix."""
    for at in compress(count(), map(is_not, first, second)):
        if not same(first[at], second[at]):
            return at
    return min(len(first), len(second))


class Folded(NamedTuple):
    # They are kept in the memo, so neither the list nor its items may be changed.
    results: list[Any]
    features: frozenset[str]


class _Fold(Struct, frozen=True, gc=False):
    items: list[Any]
    folded: Folded
    # Before each item and after the last: how many results, the last of them, and the features.
    marks: list[tuple[int, Any, frozenset[str]]]


_UNSTARTED = _Fold([], Folded([], frozenset()), [(0, None, frozenset())])


def fold(items: list[Any], step: Callable[..., None], memo: Memo, *options: Hashable) -> Folded:
    """Calls `step(item, results, features, *options)` for the items that are new.

    A step appends what its item becomes, and names the features that it met. It may also replace
    the last result, with a new object.
    """
    if type(items) is not list:
        raise TypeError("a list was expected")
    before: _Fold = memo.notes.get(name := (step, options), _UNSTARTED)
    if items is before.items:
        return before.folded
    kept = shared_items(items, before.items)
    marks = before.marks[: kept + 1]
    length, last, features = marks[-1]
    results, met = before.folded.results[:length], set(features)
    if last is not None:
        results[-1] = last
    for item in items[kept:]:
        step(item, results, met, *options)
        if len(met) > len(features):
            features = frozenset(met)
        marks.append((len(results), results[-1] if results else None, features))
    memo.notes[name] = after = _Fold(items, Folded(results, features), marks)
    return after.folded

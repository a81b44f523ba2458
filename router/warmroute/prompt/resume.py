"""One rendering of a template that `loops.py` rewrote. It skips the rounds that cannot differ."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple

from jinja2 import Template, Undefined
from jinja2.runtime import Macro
from jinja2.sandbox import safe_range
from jinja2.utils import Namespace
from msgspec import Struct

from warmroute.api import Body
from warmroute.prompt.memo import same, shared_items
from warmroute.prompt.sandbox import raise_exception

# The run's name in a template, and the start of every other name that the rewrite adds.
RUN = "warmroute_run_"
LOOP_FIELDS = ("index0", "index", "first", "last", "previtem", "nextitem")

_SCALARS = frozenset({type(None), bool, int, float})
_DATA = _SCALARS | {str, list, dict, tuple}
_PURE = (safe_range, Namespace, dict, raise_exception)
# A template that gathers its text in a namespace would have every stage of it kept.
_MAX_STATE_CHARS = 256
_ABSENT = object()
_NO_ITEM = Undefined("the loop has no such item")


class Bound(NamedTuple):
    """A variable, or its attribute or its length, plus a number."""

    name: str
    attribute: str
    is_length: bool
    offset: int


class Plan(NamedTuple):
    """What one loop reads and writes. A pair is a variable and its attribute, which may be ""."""

    names: list[str]
    values: list[tuple[str, str]]
    lists: list[str]
    bounds: list[Bound]
    written: list[tuple[str, str]]
    looks_ahead: bool


class _Inputs(Struct, frozen=True):
    items: list[Any]
    values: list[Any]
    lists: list[Any]
    bounds: list[Any]


# Before a round: the highest position asked about so far, the bytes that the loop has written,
# and the namespace attributes that it has changed.
_Change = tuple[str, str, Any]
_Mark = tuple[float, int, tuple[_Change, ...]]


class _Loop(Struct, frozen=True, gc=False):
    inputs: _Inputs
    start: int
    marks: list[_Mark]


class Rendering(Struct, frozen=True, gc=False):
    data: bytes
    loops: dict[int, _Loop]


def render(
    template: Template, plans: list[Plan], variables: Body, before: Rendering | None
) -> Rendering:
    run = _Run(plans, before or Rendering(b"", {}))
    write = run.pending.append
    for text in template.root_render_func(template.new_context(variables | {RUN: run})):
        write(text)
    run.flush()
    rendering = Rendering(b"".join(run.parts), run.loops)
    # Macros keep the run alive until the next garbage collection.
    run.__dict__.clear()
    return rendering


class _Run:
    def __init__(self, plans: list[Plan], before: Rendering) -> None:
        self.pending: list[str] = []
        self.parts: list[bytes | memoryview] = []
        self.loops: dict[int, _Loop] = {}
        self._plans = plans
        self._before = before
        self._size = 0
        self._reach: float = -1

    def flush(self) -> int:
        if self.pending:
            self.parts.append(data := "".join(self.pending).encode())
            self.pending.clear()
            self._size += len(data)
        return self._size

    def resume(self, over: Any, number: int, values: list[Any]) -> Iterator[tuple[Any, ...]]:
        """The item and the `LOOP_FIELDS` of each round that has to run."""
        plan, items, start = self._plans[number], list(over), self.flush()
        scope = dict(zip(plan.names, values, strict=True))
        inputs = _Inputs(
            items,
            [_frozen(_read(scope[name], attribute)) for name, attribute in plan.values],
            [_frozen(scope[name]) for name in plan.lists],
            [_limit(scope[bound.name], bound) for bound in plan.bounds],
        )
        initial = [
            (name, attribute, _read(scope[name], attribute))
            for name, attribute in plan.written
            if type(scope[name]) is Namespace
        ]
        marks: list[_Mark] = []
        changed: tuple[_Change, ...] = ()
        first, self._reach = 0, -1
        if (before := self._before.loops.get(number)) and (first := _kept(before, inputs, plan)):
            marks = before.marks[:first]
            self._reach, size, changed = before.marks[first]
            self.parts.append(memoryview(self._before.data)[before.start : before.start + size])
            self._size += size
            for name, attribute, value in changed:
                scope[name][attribute] = value
        self.loops[number] = _Loop(inputs, start, marks)

        end = len(items) - 1
        for index in range(first, end + 2):
            if initial:
                changed = tuple(
                    (name, attribute, value)
                    for name, attribute, was in initial
                    if (value := _read(scope[name], attribute)) is not was
                )
            size = self.flush() - start
            if len(marks) == index and (not changed or all(map(_can_keep, changed))):
                marks.append((self._reach, size, changed))
            if index <= end:
                previous = items[index - 1] if index else _NO_ITEM
                following = items[index + 1] if index < end else _NO_ITEM
                yield items[index], index, index + 1, not index, index == end, previous, following

    def index(self, position: Any, container: Any) -> Any:
        if type(container) is list:
            self._ask(position if type(position) is int and position >= 0 else math.inf)
        return position

    def compare(self, position: Any, bound: Any) -> Any:
        if type(bound) is int:
            self._ask(position if type(position) is int else math.inf)
        return position

    def count(self, positions: range) -> Iterator[int]:
        for position in positions:
            self._ask(position)
            yield position
        self._ask(positions.stop)

    def _ask(self, position: float) -> None:
        if position > self._reach:
            self._reach = position


FILTERS = {RUN + name: getattr(_Run, name) for name in ("resume", "index", "compare", "count")}


def _read(value: Any, attribute: str) -> Any:
    return getattr(value, attribute, _ABSENT) if attribute and type(value) is Namespace else value


def _frozen(value: Any) -> Any:
    """What to compare with the next rendering's. A clock or a counter equals nothing."""
    if (kind := type(value)) in _DATA or value is _ABSENT:
        return value
    if kind is Undefined:
        return Undefined
    if kind is Macro:
        return Macro, value.name
    return value if value in _PURE else object()


def _limit(value: Any, bound: Bound) -> Any:
    """An integer, or else something that must stay the same."""
    number = _read(value, bound.attribute)
    if bound.is_length:
        number = len(value) if type(value) is list else (_frozen(value),)
    return number + bound.offset if type(number) is int else _frozen(number)


def _can_keep(change: _Change) -> bool:
    value = change[-1]
    return type(value) in _SCALARS or (type(value) is str and len(value) <= _MAX_STATE_CHARS)


def _kept(before: _Loop, new: _Inputs, plan: Plan) -> int:
    """How many rounds would go exactly as they did."""
    old = before.inputs
    if not same(old.values, new.values):
        return 0
    rounds = shared_items(old.items, new.items)
    if plan.looks_ahead and not rounds == len(old.items) == len(new.items):
        rounds -= 1
    # Positions from these on may get another answer.
    limits = []
    for was, now in zip(old.lists, new.lists, strict=True):
        if type(was) is list and type(now) is list:
            if (shared := shared_items(was, now)) < max(len(was), len(now)):
                limits.append(shared)
        elif not same(was, now):
            return 0
    for was, now in zip(old.bounds, new.bounds, strict=True):
        if not same(was, now):
            if not (type(was) is int and type(now) is int):
                return 0
            limits.append(min(was, now))
    marks = len(before.marks)
    if limits:
        marks = bisect_left(before.marks, min(limits), key=itemgetter(0))
    return max(min(rounds, marks - 1), 0)

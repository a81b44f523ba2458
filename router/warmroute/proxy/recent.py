"""Keeps recent conversations in parsed form, so that a turn parses only what it adds.

If a body has the bytes of an earlier one up to the end of a message, those messages are replaced
by `{}` and the rest is parsed as usual. The earlier messages and their memo are then used again.
"""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from warmroute.api import Body
from warmroute.prompt.memo import Memo
from warmroute.proxy.body import check_fields, parse_body, split_fields, weigh
from warmroute.proxy.errors import ApiError

# Clients move their cache marks, so the last few messages can change from turn to turn.
_CUTS = 5
# A body is found by the bytes just before a multiple of this offset.
_GRID = 1024
_ANCHOR_BYTES = 48
_MAX_COMPARISONS = 8
_OPENING_BYTES = 200
# Besides its parsed values, a conversation is held as it came, rendered, and as tokens.
_COPIES = 3
# When more conversations are active than fit, plain LRU would drop each just before its turn.
_ACTIVE_SECONDS = 60.0
_FORGET_SECONDS = 1800.0

_split_items = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode = msgspec.json.Decoder().decode


@dataclass(slots=True, eq=False)
class Parsed:
    raw: bytes
    # Later turns share its values, so they must never be changed.
    body: Body
    memo: Memo
    # The rest is for finding it again.
    fields: dict[str, msgspec.Raw]
    # Where the list of messages starts, and how many messages end at each of the last offsets.
    start: int = 0
    cuts: tuple[tuple[int, int], ...] = ()
    # How many leading messages an earlier body had too.
    known: int = 0
    value_bytes: int = 0
    # The memo can still have notes on the longest body that it has been through.
    longest: int = 0


class Earlier(NamedTuple):
    parsed: Parsed
    items: int
    offset: int


def parse_turn(raw: bytes, name: str, earlier: Earlier | None) -> Parsed:
    """`name` is the field with the messages. Raises as `parse_body` does. Safe in a thread."""
    try:
        parsed = (earlier and _parse(raw, name, earlier)) or _parse(raw, name, None)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, ApiError):
        parsed = None
    return parsed or Parsed(raw, parse_body(raw), Memo(), {})


def _parse(raw: bytes, name: str, earlier: Earlier | None) -> Parsed | None:
    before, known, offset = earlier or (Parsed(b"", {name: []}, Memo(), {}), 0, 0)
    document = b"".join((raw[: before.start], b"[{}", memoryview(raw)[offset:])) if known else raw
    fields = split_fields(document)
    if (listed := fields.pop(name, None)) is None or memoryview(listed)[0] != ord("["):
        return None
    # A `Raw` does not say where it lies. Its start will do if that is found once only.
    start = document.find(opening := memoryview(listed)[:_OPENING_BYTES])
    # A name can be given twice, and then the last counts.
    if document.find(opening, start + 1) >= 0 or (known and start != before.start):
        return None
    spans = _split_items(listed)[bool(known) :]
    # One at a time, so that a thread doing this for a huge body lets the event loop run.
    items = [_decode(span) for span in spans]
    body: Body = {}
    changed: list[Any] = [items]
    reused = offset - before.start
    for field, text in fields.items():
        if text == before.fields.get(field):
            body[field] = before.body[field]
            reused += len(text)
        else:
            changed.append(body.setdefault(field, _decode(text)))
    # Speed can be seen, so nothing is shared between salts.
    if known and body.get("cache_salt") != before.body.get("cache_salt"):
        return None
    values = weigh(changed) + before.value_bytes * reused // max(len(before.raw), 1)
    check_fields(body)
    body[name] = before.body[name][:known] + items

    # Only an object is sure to end where its bytes do: a number could go on.
    cuts: list[tuple[int, int]] = []
    end = start + len(listed) + len(raw) - len(document)
    for span, item in zip(spans[: -_CUTS - 1 : -1], reversed(items), strict=False):
        if type(item) is not dict:
            break
        end = raw.rindex(b"}", 0, end) + 1
        cuts.insert(0, (known + len(items) - len(cuts), end))
        end -= len(span)
    cuts[:0] = [cut for cut in before.cuts if cut[0] <= known]
    memo, longest = Memo(), len(raw)
    if 2 * len(raw) > before.longest:
        memo, longest = Memo(before.memo.notes.copy()), max(longest, before.longest)
    return Parsed(raw, body, memo, fields, start, tuple(cuts[-_CUTS:]), known, values, longest)


class _Kept(Struct, frozen=True, gc=False):
    since: float
    size: int
    anchors: list[Hashable]


class Recent:
    """Bodies in different scopes share nothing."""

    def __init__(self, max_bytes: int) -> None:
        self.used_bytes = 0
        self._max_bytes = max_bytes
        self._kept: OrderedDict[Parsed, _Kept] = OrderedDict()
        self._anchors: dict[Hashable, Parsed] = {}

    def find(self, raw: bytes, scope: Hashable) -> Earlier | None:
        anchored, comparisons = self._anchors.get, _MAX_COMPARISONS
        for at in range(min(len(raw), self._max_bytes // _COPIES) // _GRID * _GRID, -1, -_GRID):
            if (parsed := anchored((scope, at, raw[at - _ANCHOR_BYTES : at]))) is None:
                continue
            view = memoryview(parsed.raw)
            for items, offset in reversed(parsed.cuts):
                # A cut before this anchor has its own, and another body may match more.
                if offset >= at and raw.startswith(view[:offset]):
                    return Earlier(parsed, items, offset)
            if not (comparisons := comparisons - 1):
                break
        return None

    def keep(self, parsed: Parsed, earlier: Earlier | None, scope: Hashable, now: float) -> None:
        # To share one message out of several is to share no more than the system prompt.
        if earlier and parsed.known >= min(2, earlier.parsed.cuts[-1][0]):
            self._drop(earlier.parsed)
        size = _COPIES * parsed.longest + parsed.value_bytes
        if not parsed.cuts or size > self._max_bytes // 4:
            return
        while self._kept:
            oldest, kept = next(iter(self._kept.items()))
            crowded = self.used_bytes + size > self._max_bytes
            if now - kept.since < (_ACTIVE_SECONDS if crowded else _FORGET_SECONDS):
                break
            self._drop(oldest)
        if self.used_bytes + size <= self._max_bytes:
            grid = {offset // _GRID * _GRID for _, offset in parsed.cuts}
            anchors: list[Hashable] = [
                (scope, at, parsed.raw[at - _ANCHOR_BYTES : at]) for at in grid
            ]
            self._anchors.update(dict.fromkeys(anchors, parsed))
            self._kept[parsed] = _Kept(now, size, anchors)
            self.used_bytes += size

    def _drop(self, parsed: Parsed) -> None:
        if kept := self._kept.pop(parsed, None):
            self.used_bytes -= kept.size
            for anchor in kept.anchors:
                if self._anchors.get(anchor) is parsed:
                    del self._anchors[anchor]

"""The last request of each line of a conversation, and the marks by which the next finds it."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from warmroute.api import Api
from warmroute.insights.diagnosis import ENDING_TOKENS
from warmroute.prompt.keys import TOKEN_BYTES

MAX_THREADS = 20_000
# A thread without its request: the objects, and its marks in the table.
THREAD_BYTES = 3000
# Prompt text is private, so it is not held for longer than a cache would plausibly last.
_KEEP_SECONDS = 3600.0
_THREADS_PER_MARK = 16

_ANCHORED_TOKENS = 384
_ANCHORS = 6
_WINDOW_TOKENS = 24
_ANCHOR_BELOW = np.uint64(2**64 // 16)
_MIX = np.uint64(0x9E3779B97F4A7C15)


class Visit(NamedTuple):
    """Where a request ran, and the counts that its worker reported."""

    worker: str
    engine_started: float | None
    prompt_tokens: int
    arrived: float
    ended: float


class Kept(NamedTuple):
    """All that a diagnosis needs. It stays in this process."""

    api: Api
    raw: bytes
    packed: bytes
    # The client's own bytes, if the stabiliser changed them.
    unedited: bytes | None

    @property
    def size(self) -> int:
        return len(self.raw) + len(self.packed) + len(self.unedited or b"")


@dataclass(slots=True, eq=False)
class Thread:
    # The key of its identity.
    owner: int
    conversation: int
    model: tuple[str, str | None]
    exact: bool
    visit: Visit
    tokens: int
    ending: bytes
    marks: set[int]
    # Given up when memory is short. The digest of all before the ending then stands in.
    kept: Kept | None
    digest: int = 0
    anchors: int = 0

    def shared_with(self, packed: bytes, endings: Iterable[bytes]) -> int | None:
        """Its tokens that begin `packed`, if that is all of them but one of these endings."""
        start = self.tokens * TOKEN_BYTES - len(self.ending)
        for cut in endings:
            rest = self.ending.removesuffix(cut)
            if packed.startswith(rest, start):
                if self.kept:
                    same = packed.startswith(memoryview(self.kept.packed)[:start])
                else:
                    same = xxh3_64_intdigest(memoryview(packed)[:start]) == self.digest
                return (start + len(rest)) // TOKEN_BYTES if same else None
        return None


def ending_of(packed: bytes) -> bytes:
    return packed[-ENDING_TOKENS * TOKEN_BYTES :]


def _anchors(packed: bytes) -> list[int]:
    """Hashes of about every 16th run of tokens, chosen by content, so wherever the run lies."""
    mixed = (np.frombuffer(packed, np.uint32) + _MIX) * _MIX
    mixed ^= mixed >> np.uint64(29)
    sums = (mixed * _MIX).cumsum()
    windows = sums[_WINDOW_TOKENS:] - sums[:-_WINDOW_TOKENS]
    found: list[int] = windows[windows < _ANCHOR_BELOW].tolist()
    return found


class Threads:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._max_threads = min(MAX_THREADS, max(max_bytes // (2 * THREAD_BYTES), 1))
        self._kept_bytes = 0
        # Both oldest first.
        self._all: OrderedDict[Thread, None] = OrderedDict()
        self._keeping: OrderedDict[Thread, None] = OrderedDict()
        # Anchors are made only when needed, which in append-only traffic is never.
        self._unanchored: dict[Thread, None] = {}
        self._by_mark: dict[int, list[Thread]] = {}

    def __len__(self) -> int:
        return len(self._all)

    @property
    def used_bytes(self) -> int:
        return self._kept_bytes + len(self._all) * THREAD_BYTES

    def marked(self, marks: Iterable[int]) -> Iterator[list[Thread]]:
        """The threads with each of these marks that any has, oldest first."""
        return filter(None, map(self._by_mark.get, marks))

    def newest(self) -> Iterator[Thread]:
        """Those whose requests are kept."""
        return reversed(self._keeping)

    def ending_within(self, owner: int, packed: bytes) -> set[Thread]:
        """The owner's threads whose last tokens are, for the most part, somewhere in a prompt."""
        for thread in list(self._unanchored):
            self._anchor(thread)
        marks = set(map(owner.__xor__, _anchors(packed)))
        votes = Counter(chain.from_iterable(self.marked(marks)))
        return {thread for thread, count in votes.items() if 2 * count >= thread.anchors}

    def add(self, thread: Thread) -> None:
        assert thread.kept
        self._all[thread] = self._keeping[thread] = self._unanchored[thread] = None
        self._kept_bytes += thread.kept.size
        self._file(thread, thread.marks)
        if len(self._all) > self._max_threads:
            self.remove(next(iter(self._all)))
        if thread.kept and thread.kept.size > self._max_bytes // 2:
            self._slim(thread)
        while self._keeping and self.used_bytes > self._max_bytes:
            self._slim(next(iter(self._keeping)))

    def remove(self, thread: Thread) -> None:
        del self._all[thread]
        self._release(thread)
        for mark in thread.marks:
            sharing = self._by_mark[mark]
            sharing.remove(thread)
            if not sharing:
                del self._by_mark[mark]

    def expire(self, now: float) -> None:
        while self._keeping and now - next(iter(self._keeping)).visit.ended > _KEEP_SECONDS:
            self._slim(next(iter(self._keeping)))

    def _file(self, thread: Thread, marks: set[int]) -> None:
        for mark in marks:
            sharing = self._by_mark.setdefault(mark, [])
            sharing.append(thread)
            if len(sharing) > _THREADS_PER_MARK:
                sharing.pop(0).marks.remove(mark)

    def _anchor(self, thread: Thread) -> None:
        assert thread.kept
        del self._unanchored[thread]
        # Most of a short prompt is a head that all conversations share.
        start = thread.tokens - min(_ANCHORED_TOKENS, thread.tokens // 3)
        found = _anchors(thread.kept.packed[start * TOKEN_BYTES :])
        spread = found[:: max(len(found) // _ANCHORS, 1)]
        marks = set(map(thread.owner.__xor__, spread)) - thread.marks
        thread.anchors = len(marks)
        thread.marks |= marks
        self._file(thread, marks)

    def _slim(self, thread: Thread) -> None:
        assert thread.kept
        if thread in self._unanchored:
            self._anchor(thread)
        packed = thread.kept.packed
        thread.digest = xxh3_64_intdigest(memoryview(packed)[: len(packed) - len(thread.ending)])
        self._release(thread)

    def _release(self, thread: Thread) -> None:
        if thread.kept:
            self._kept_bytes -= thread.kept.size
            del self._keeping[thread]
            self._unanchored.pop(thread, None)
            thread.kept = None

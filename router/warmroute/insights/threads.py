"""The last request of each line of a conversation, and the marks by which the next finds it."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from itertools import chain

from xxhash import xxh3_64_intdigest

from warmroute.insights.anchors import anchors
from warmroute.insights.diagnosis import ENDING_TOKENS
from warmroute.insights.seen import Kept, Seen
from warmroute.prompt.keys import TOKEN_BYTES

MAX_THREADS = 20_000
# A thread without its request: the objects, and its marks in the table.
THREAD_BYTES = 3000
# Prompt text is private, so it is not held for longer than a cache would plausibly last.
_KEEP_SECONDS = 3600.0
_THREADS_PER_MARK = 16
_ENDING_BYTES = ENDING_TOKENS * TOKEN_BYTES
_ANCHORED_TOKENS = 384
_ANCHORS = 6


class Thread:
    """Its prompt is known by three parts, so recognising it takes no longer however long it is.

    The blocks before the ending have a chained key, the `tip`. The tokens from there to the ending
    have a `digest`. The `ending` may hold the generation prompt, so its tokens are kept.
    """

    __slots__ = (
        *("anchors", "blocks", "conversation", "digest", "ending", "exact", "kept", "marks"),
        *("model", "owner", "start", "tip", "tokens", "visit"),
    )

    def __init__(self, seen: Seen, conversation: int) -> None:
        self.owner = seen.identity.key
        self.conversation = conversation
        self.model = seen.model
        self.exact = seen.exact
        self.visit = seen.visit
        self.tokens = tokens = seen.tokens
        self.blocks = blocks = max(tokens - ENDING_TOKENS, 0) // seen.block_size
        self.tip = seen.keys[blocks - 1] if blocks else 0
        self.start = blocks * seen.block_size
        tail = seen.request.prompt.between(self.start, tokens)
        self.digest = xxh3_64_intdigest(tail[:-_ENDING_BYTES])
        self.ending = tail[-_ENDING_BYTES:]
        self.marks: list[int] = []
        # How many of the marks are anchors. They are made when needed: for appends, never.
        self.anchors: int | None = None
        # Given up when memory is short.
        self.kept: Kept | None = seen.request

    def shared_with(self, seen: Seen, endings: Iterable[bytes]) -> int | None:
        """Its tokens that begin the request, if that is all of them but one of these endings."""
        blocks, keys = self.blocks, seen.keys
        if self.model != seen.model or blocks > len(keys):
            return None
        if blocks and keys[blocks - 1] != self.tip:
            return None
        tail = seen.request.prompt.between(self.start, self.tokens)
        before = (self.tokens - self.start) * TOKEN_BYTES - len(self.ending)
        if xxh3_64_intdigest(tail[:before]) == self.digest:
            for cut in endings:
                if tail.startswith(rest := self.ending.removesuffix(cut), before):
                    return self.start + (before + len(rest)) // TOKEN_BYTES
        return None


class Threads:
    def __init__(self, max_bytes: int) -> None:
        self.used_bytes = 0
        self._max_bytes = max_bytes
        self._max_threads = min(MAX_THREADS, max(max_bytes // (2 * THREAD_BYTES), 1))
        # Those with their requests and those without, both oldest first.
        self._keeping: OrderedDict[Thread, None] = OrderedDict()
        self._slim: OrderedDict[Thread, None] = OrderedDict()
        self._by_mark: dict[int, list[Thread]] = {}

    def under(self, mark: int) -> list[Thread]:
        """Oldest first."""
        return self._by_mark.get(mark) or []

    def marked(self, marks: Iterable[int]) -> Iterator[list[Thread]]:
        """The threads under each of these marks that any has."""
        return filter(None, map(self._by_mark.get, marks))

    def newest(self) -> Iterator[Thread]:
        """Those whose requests are kept."""
        return reversed(self._keeping)

    def ending_within(self, owner: int, packed: bytes) -> set[Thread]:
        """The owner's threads whose last tokens are, for the most part, somewhere in a prompt."""
        # In the dictionary's own order, which is several times faster to walk.
        for thread in dict.keys(self._keeping):
            if thread.anchors is None and thread.owner == owner:
                self._anchor(thread)
        found: set[int] = set()
        for marks in anchors(packed, owner):
            found.update(filter(self._by_mark.__contains__, marks))
        votes = Counter(chain.from_iterable(self.marked(found)))
        return {thread for thread, count in votes.items() if 2 * count >= (thread.anchors or 0)}

    def add(self, thread: Thread, marks: list[int]) -> None:
        assert thread.kept
        size = thread.kept.size
        self._keeping[thread] = None
        self.used_bytes += size + THREAD_BYTES
        self._file(thread, marks)
        if len(self._keeping) + len(self._slim) > self._max_threads:
            self.remove(next(iter(self._slim or self._keeping)))
        if 2 * size > self._max_bytes:
            self._shrink(thread)
        while self.used_bytes > self._max_bytes and self._keeping:
            self._shrink(next(iter(self._keeping)))

    def remove(self, thread: Thread) -> None:
        del (self._keeping if thread.kept else self._slim)[thread]
        self.used_bytes -= THREAD_BYTES + (thread.kept.size if thread.kept else 0)
        by_mark = self._by_mark
        for mark in thread.marks:
            if len(sharing := by_mark[mark]) == 1:
                del by_mark[mark]
            else:
                sharing.remove(thread)

    def expire_one(self, now: float) -> bool:
        """Gives up the oldest request if its time is over."""
        oldest = next(iter(self._keeping), None)
        if oldest is None or now - oldest.visit.ended <= _KEEP_SECONDS:
            return False
        self._shrink(oldest)
        return True

    def _file(self, thread: Thread, marks: list[int]) -> None:
        thread.marks += marks
        by_mark = self._by_mark
        for mark in marks:
            if (sharing := by_mark.get(mark)) is None:
                by_mark[mark] = [thread]
                continue
            sharing.append(thread)
            if len(sharing) > _THREADS_PER_MARK:
                sharing.pop(0).marks.remove(mark)

    def _anchor(self, thread: Thread) -> None:
        assert thread.kept
        # Most of a short prompt is a head that all conversations share.
        start = thread.tokens - min(_ANCHORED_TOKENS, thread.tokens // 3)
        found = next(anchors(thread.kept.prompt.between(start, thread.tokens), thread.owner), [])
        marks = list(set(found[:: max(len(found) // _ANCHORS, 1)]))
        thread.anchors = len(marks)
        self._file(thread, marks)

    def _shrink(self, thread: Thread) -> None:
        assert thread.kept
        if thread.anchors is None:
            self._anchor(thread)
        self.used_bytes -= thread.kept.size
        thread.kept = None
        del self._keeping[thread]
        self._slim[thread] = None

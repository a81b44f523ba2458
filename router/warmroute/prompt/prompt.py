"""What the rest of the router knows about a request's prompt."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Protocol

from msgspec import Struct

from warmroute.prompt.keys import TOKEN_BYTES, chain_keys


class Prompt(Protocol):
    @property
    def token_count(self) -> int: ...

    @property
    def exact(self) -> bool:
        """False for stand-in tokens, which no worker's events will ever confirm."""

    @property
    def packed(self) -> bytes:
        """All token ids, as `pack_tokens` gives them."""

    def between(self, start: int, stop: int) -> bytes:
        """The packed tokens at these positions. Cheap near the end."""

    def keys(self, root: int, block_size: int) -> Sequence[int]:
        """The chained key of each full block."""


@dataclass(frozen=True, slots=True)
class WholePrompt:
    """A prompt that arrived in one piece, so nothing of it is cached."""

    packed: bytes
    exact: bool = True

    @property
    def token_count(self) -> int:
        return len(self.packed) // TOKEN_BYTES

    def between(self, start: int, stop: int) -> bytes:
        return self.packed[start * TOKEN_BYTES : stop * TOKEN_BYTES]

    def keys(self, root: int, block_size: int) -> Sequence[int]:
        return array("Q", chain_keys(root, self.packed, block_size))


class _KeyRun(Struct, frozen=True, gc=False):
    """The keys of the blocks that end in one segment, and what the next block starts from."""

    layout: tuple[int, int]
    keys: bytes
    parent: int
    rest: bytes


@dataclass(slots=True)
class Segment:
    """A stretch of tokens that only ever follows one and the same text."""

    name: int
    packed: bytes
    closing: bytes  # The added token that it ends with.
    next_length: int = 0  # Of the segment that last came after it; saves searching for the cut.
    run: _KeyRun | None = None


class SegmentedPrompt:
    """A prompt that shares its leading segments, and their keys, with the turns before it."""

    __slots__ = ("_segments", "_tail", "token_count")
    exact = True

    def __init__(self, segments: list[Segment], tail: bytes) -> None:
        self._segments = segments
        self._tail = tail
        size = sum([len(segment.packed) for segment in segments]) + len(tail)
        self.token_count = size // TOKEN_BYTES

    @property
    def packed(self) -> bytes:
        return b"".join([*(segment.packed for segment in self._segments), self._tail])

    def between(self, start: int, stop: int) -> bytes:
        parts, offset = [], self.token_count * TOKEN_BYTES
        start, stop = start * TOKEN_BYTES, stop * TOKEN_BYTES
        for piece in chain([self._tail], (segment.packed for segment in reversed(self._segments))):
            offset -= len(piece)
            parts.append(piece[max(start - offset, 0) : max(stop - offset, 0)])
            if offset <= start:
                break
        return b"".join(reversed(parts))

    def keys(self, root: int, block_size: int) -> Sequence[int]:
        run = _KeyRun(layout := (root, block_size), b"", root, b"")
        parts = []
        for segment in self._segments:
            if (known := segment.run) is None or known.layout != layout:
                known = segment.run = _next_run(run, segment.packed)
            run = known
            parts.append(run.keys)
        parts.append(_next_run(run, self._tail).keys)
        return array("Q", b"".join(parts))


def _next_run(before: _KeyRun, packed: bytes) -> _KeyRun:
    packed, block_size = before.rest + packed, before.layout[1]
    keys = chain_keys(before.parent, packed, block_size)
    rest = packed[len(keys) * block_size * TOKEN_BYTES :]
    parent = keys[-1] if keys else before.parent
    return _KeyRun(before.layout, array("Q", keys).tobytes(), parent, rest)

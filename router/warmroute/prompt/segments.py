"""Incremental tokenization: a turn pays only for the text that is new.

A tokenizer finds its added tokens first and handles the text between them separately, so nothing
crosses an added token. Text is cut just after one, and each segment is named by a hash of all the
text up to its end. A segment is tokenized with the token before it put back in front, so that
rules about what follows a token or starts a text (rstrip, Metaspace "first") act as in the whole.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy
from tokenizers import AddedToken, CompiledTokenizer
from xxhash import xxh3_64_intdigest

from warmroute.prompt.keys import TOKEN_BYTES, chain_keys
from warmroute.prompt.lru import Lru

# Every turn visits each segment, and tokenizes the last one again. This size balances the two.
SEGMENT_BYTES = 8192
CACHE_BYTES = 64 << 20
KEY_BYTES = 44  # A 64-bit Python integer and its slot in a list.


@dataclass(slots=True)
class Segment:
    name: int
    packed: bytes
    closing: bytes  # The added token that it ends with.
    next_length: int = 0  # Of the segment that last came after it; saves searching for the cut.


class KeyRun(NamedTuple):
    """The keys of the blocks that end in one segment, and what the next block starts from."""

    keys: list[int]
    parent: int
    rest: bytes


@dataclass(frozen=True, slots=True)
class Split:
    """A text as the leading segments that are cached, and the bytes after them."""

    known: list[Segment]
    new: bytes
    add_special_tokens: bool
    # What the first segment's name is derived from.
    root: int


@dataclass(frozen=True, slots=True)
class SegmentedPrompt:
    segments: list[Segment]
    tail: bytes
    runs: Lru[KeyRun]
    token_count: int
    exact: bool = True

    @property
    def packed(self) -> bytes:
        return b"".join([*(segment.packed for segment in self.segments), self.tail])

    def keys(self, root: int, block_size: int) -> Sequence[int]:
        keys: list[int] = []
        run = KeyRun([], root, b"")
        for segment in self.segments:
            name = segment.name, root, block_size
            if cached := self.runs.get(name):
                run = cached
            else:
                run = _next_run(run, segment.packed, block_size)
                self.runs.put(name, run, len(run.keys) * KEY_BYTES + len(run.rest))
            keys += run.keys
        keys += _next_run(run, self.tail, block_size).keys
        return keys


def _next_run(before: KeyRun, packed: bytes, block_size: int) -> KeyRun:
    packed = before.rest + packed
    keys = chain_keys(before.parent, packed, block_size)
    rest = packed[len(keys) * block_size * TOKEN_BYTES :]
    return KeyRun(keys, keys[-1] if keys else before.parent, rest)


def safe_cuts(added: Iterable[AddedToken], templates: str) -> list[str]:
    """The added tokens named in `templates` that are one token wherever their text occurs."""
    added = list(added)
    every_token = "\0".join(token.content for token in added)
    endings = {token.content[i:] for token in added for i in range(1, len(token.content))}
    return [
        text
        for token in added
        if (text := token.content) in templates
        and not (token.normalized or token.single_word)
        and text == text.strip()  # A neighbour that strips spaces could take part of it.
        and every_token.count(text) == 1  # A longer token could contain it,
        and not any(text[:i] in endings for i in range(1, len(text)))  # or run into its start.
    ]


class Segmenter:
    def __init__(
        self,
        tokenizer: CompiledTokenizer,
        templates: str,
        segment_bytes: int = SEGMENT_BYTES,
        cache_bytes: int = CACHE_BYTES,
    ) -> None:
        self._tokenizer = tokenizer
        self._segment_bytes = segment_bytes
        self.segments: Lru[Segment] = Lru(cache_bytes // 2)
        self.runs: Lru[KeyRun] = Lru(cache_bytes // 2)

        cuts = safe_cuts(tokenizer.added_tokens.values(), templates)
        cuts = [cut for cut in cuts if len(self._pack(cut)) == TOKEN_BYTES]
        self._cut = re.compile("|".join(map(re.escape, cuts)).encode()) if cuts else None

        # What `add_special_tokens` puts around a text, such as a leading BOS.
        wrapped = self._pack("a", add_special_tokens=True)
        self._before, _, self._after = wrapped.partition(self._pack("a") or wrapped or b"\0")

    def split(self, text: str, add_special_tokens: bool = False, scope: int = 0) -> Split:
        """Find how much of the text is already tokenized. Cheap, however much is new.

        Texts in different scopes share nothing.
        """
        data = text.encode()
        view = memoryview(data)
        known: list[Segment] = []
        name = root = scope ^ add_special_tokens
        start = guess = 0
        while True:
            end = start + guess
            segment = guess and self.segments.get(xxh3_64_intdigest(view[start:end], name))
            if not segment or end > len(data):
                if not (cut := self._next_cut(data, start)):
                    break
                end = cut.end()
                if not (segment := self.segments.get(xxh3_64_intdigest(view[start:end], name))):
                    break
                if known:
                    known[-1].next_length = end - start
            known.append(segment)
            name, start, guess = segment.name, end, segment.next_length
        return Split(known, data[start:], add_special_tokens, root)

    def tokenize(self, split: Split) -> SegmentedPrompt:
        """Tokenize what is new, and keep its whole segments for later turns."""
        segments, data, start = list(split.known), split.new, 0
        while cut := self._next_cut(data, start):
            text = data[start : cut.end()]
            parent = segments[-1].name if segments else split.root
            packed = self._pack_after(segments, text, split.add_special_tokens)
            segment = Segment(xxh3_64_intdigest(text, parent), packed, cut[0])
            self.segments.put(segment.name, segment, len(packed))
            if segments:
                segments[-1].next_length = len(text)
            segments.append(segment)
            start = cut.end()
        tail = self._pack_after(segments, data[start:], split.add_special_tokens)
        if split.add_special_tokens:
            tail += self._after
        size = sum([len(segment.packed) for segment in segments]) + len(tail)
        return SegmentedPrompt(segments, tail, self.runs, size // TOKEN_BYTES)

    def _next_cut(self, data: bytes, start: int) -> re.Match[bytes] | None:
        return self._cut.search(data, start + self._segment_bytes) if self._cut else None

    def _pack_after(self, segments: list[Segment], text: bytes, add_special_tokens: bool) -> bytes:
        if segments:
            return self._pack((segments[-1].closing + text).decode())[TOKEN_BYTES:]
        return (self._before if add_special_tokens else b"") + self._pack(text.decode())

    def _pack(self, text: str, add_special_tokens: bool = False) -> bytes:
        encoding = self._tokenizer.encode(
            text, add_special_tokens=add_special_tokens, padding=None, truncation=None
        )
        return numpy.from_dlpack(encoding.ids_dlpack).astype(numpy.uint32).tobytes()

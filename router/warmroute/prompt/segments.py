"""Incremental tokenization: a turn pays only for the text that is new.

A tokenizer finds its added tokens first and handles the text between them separately, so nothing
crosses an added token. Text is cut just after one, and each segment is named by a hash of all the
text up to its end. A segment is tokenized with the token before it put back in front, so that
rules about what follows a token or starts a text (rstrip, Metaspace "first") act as in the whole.
"""

import re
from collections import deque
from collections.abc import Iterable

import numpy
from msgspec import Struct
from msgspec.structs import astuple
from tokenizers import AddedToken, CompiledTokenizer
from xxhash import xxh3_64_intdigest

from warmroute.prompt.keys import TOKEN_BYTES, pack_tokens
from warmroute.prompt.lru import Lru
from warmroute.prompt.memo import Memo
from warmroute.prompt.prompt import Segment, SegmentedPrompt

# Without a memo, a turn looks up each segment and tokenizes the last again. This balances the two.
SEGMENT_BYTES = 8192
CACHE_BYTES = 64 << 20
# Below this, numpy's fixed cost is more than that of a list of the ids.
_SHORT_CHARS = 1024


class _Open(Struct, frozen=True, gc=False):
    """The start of a segment that is not full yet, up to an added token."""

    end: int
    packed: bytes
    closing: bytes


class Split(Struct, frozen=True, gc=False):
    """A text, and how much of it is already tokenized."""

    data: bytes
    add_special_tokens: bool
    # What the first segment's name is derived from.
    root: int
    known: list[Segment]
    known_bytes: int
    open: _Open

    @property
    def new_bytes(self) -> int:
        return len(self.data) - self.open.end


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
        self.segments: Lru[Segment] = Lru(cache_bytes)

        cuts = safe_cuts(tokenizer.added_tokens.values(), templates)
        cuts = [cut for cut in cuts if len(self._pack(cut)) == TOKEN_BYTES]
        self._cut = re.compile("|".join(map(re.escape, cuts)).encode()) if cuts else None

        # What `add_special_tokens` puts around a text, such as a leading BOS.
        wrapped = self._pack("a", add_special_tokens=True)
        self._before, _, self._after = wrapped.partition(self._pack("a") or wrapped or b"\0")

    def split(self, data: bytes, add_special_tokens: bool, scope: int, memo: Memo) -> Split:
        """Cheap, however much is new. Texts in different scopes share nothing."""
        root = scope ^ add_special_tokens
        before: Split | None = memo.notes.get(self)
        if before and before.root == root:
            done = memoryview(before.data)[: before.open.end]
            if done and data.startswith(done):
                return Split(
                    data, add_special_tokens, root, before.known, before.known_bytes, before.open
                )
        view = memoryview(data)
        known: list[Segment] = []
        name, start, guess = root, 0, 0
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
        if known:
            opened = _Open(start, b"", known[-1].closing)
        else:
            opened = _Open(0, self._before if add_special_tokens else b"", b"")
        return Split(data, add_special_tokens, root, known, start, opened)

    def tokenize(self, split: Split, memo: Memo) -> SegmentedPrompt:
        data, add_special_tokens, root, known, start, opened = astuple(split)
        segments = list(known)
        while cut := self._next_cut(data, start):
            end, packed, closing = astuple(self._extend(opened, data, cut.end(), cut[0]))
            name = xxh3_64_intdigest(data[start:end], segments[-1].name if segments else root)
            if segments:
                segments[-1].next_length = end - start
            segments.append(segment := Segment(name, packed, closing))
            # Its block keys will add an eighth.
            self.segments.put(name, segment, len(packed) * 9 // 8)
            start, opened = end, _Open(end, b"", closing)
        for cut in deque(self._cut.finditer(data, opened.end), maxlen=1) if self._cut else ():
            opened = self._extend(opened, data, cut.end(), cut[0])
        memo.notes[self] = Split(data, add_special_tokens, root, segments, start, opened)
        tail = self._extend(opened, data, len(data), b"").packed
        return SegmentedPrompt(segments, tail + self._after if add_special_tokens else tail)

    def _next_cut(self, data: bytes, start: int) -> re.Match[bytes] | None:
        return self._cut.search(data, start + self._segment_bytes) if self._cut else None

    def _extend(self, opened: _Open, data: bytes, end: int, closing: bytes) -> _Open:
        packed = self._pack((opened.closing + data[opened.end : end]).decode())
        return _Open(end, opened.packed + packed[TOKEN_BYTES if opened.closing else 0 :], closing)

    def _pack(self, text: str, add_special_tokens: bool = False) -> bytes:
        encoding = self._tokenizer.encode(
            text, add_special_tokens=add_special_tokens, padding=None, truncation=None
        )
        if len(text) < _SHORT_CHARS:
            return pack_tokens(encoding.ids)
        return numpy.from_dlpack(encoding.ids_dlpack).astype(numpy.uint32).tobytes()

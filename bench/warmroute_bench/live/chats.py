"""Turns prompts of numbered blocks into chats, so that shared blocks are shared tokens.

A prompt repeats the earlier one that brought its last known block, up to that block, and goes on
with new text. If that is all of its conversation's last prompt, the chat simply grows by a reply
and a user message. A word stands for a token.
"""

from functools import cache
from itertools import accumulate, groupby
from random import Random
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from warmroute.api import Body
from warmroute_bench.baselines.blocks import depth
from warmroute_bench.traffic.words import WORDS
from warmroute_bench.workloads import BLOCK_TOKENS, Conversation, Turn

_MESSAGE_TOKENS = 5  # What a chat template adds to each message, roughly.
# Part of that follows the text, so a cut keeps a little more to leave its last block whole.
_CUT_MARGIN = 4
_SHORTEST_GROWTH = 2 * _MESSAGE_TOKENS + 2
_SIGNATURE_WORDS = 6
_CORPUS_WORDS = 1 << 16


class _Passage(NamedTuple):
    role: str
    name: str
    tokens: int


class Chat(NamedTuple):
    messages: list[Body]
    known_tokens: int  # In whole blocks that an earlier prompt had.


class Chats:
    """Those of one run. Under another `salt` they have the same shape and share no block."""

    def __init__(self, salt: int) -> None:
        self._salt = salt
        self._origins: dict[int, tuple[_Passage, ...]] = {}
        self._latest: dict[str, tuple[Turn, tuple[_Passage, ...]]] = {}

    def write(self, conversation: Conversation, turn: Turn) -> Chat:
        blocks: list[int] = turn.blocks.tolist()
        known = depth(blocks, self._origins.__contains__)
        passages = _cut(self._origins[blocks[known - 1]], known * BLOCK_TOKENS) if known else []
        last, whole = self._latest.get(conversation.id, (None, ()))
        if (
            last
            and last.blocks[-1:].tolist() == blocks[:known][-1:]
            and turn.prompt_tokens - last.prompt_tokens >= _SHORTEST_GROWTH
        ):
            passages = list(whole)
        name = blocks[known] if known < len(blocks) else (conversation.id, turn.prompt_tokens)

        def left(end: int = turn.prompt_tokens) -> int:
            return end - sum(passage.tokens for passage in passages)

        if (system := left(conversation.system_tokens // BLOCK_TOKENS * BLOCK_TOKENS)) > 0:
            passages.append(_Passage("system", f"system {name}", system))
        elif last and passages and passages[-1].role == "user":
            reply = min(last.output_tokens + _MESSAGE_TOKENS, left() // 2)
            passages.append(_Passage("assistant", f"assistant {name}", max(reply, 1)))
        passages.append(_Passage("user", f"user {name}", max(left(), 1)))
        self._latest[conversation.id] = turn, (written := tuple(passages))
        self._origins.update(dict.fromkeys(blocks[known:], written))
        return Chat(self._messages(written), known * BLOCK_TOKENS)

    def _messages(self, passages: tuple[_Passage, ...]) -> list[Body]:
        messages = []
        for role, parts in groupby(passages, lambda passage: passage.role):
            texts = [
                self._text(part.name, max(part.tokens - (0 if at else _MESSAGE_TOKENS), 1))
                for at, part in enumerate(parts)
            ]
            messages.append({"role": role, "content": " ".join(texts)})
        return messages

    def _text(self, name: str, words: int) -> str:
        """A signature, then a slice of one long text. Fewer words give a prefix of more."""
        pieces, signature = [], xxh3_64_intdigest(name.encode(), self._salt)
        for _ in range(min(words, _SIGNATURE_WORDS)):
            signature, word = divmod(signature, len(WORDS))
            pieces.append(WORDS[word])
        text, starts = _corpus()
        at, left = xxh3_64_intdigest(name.encode()) % _CORPUS_WORDS, words - len(pieces)
        while left:
            end = min(at + left, _CORPUS_WORDS)
            pieces.append(text[starts[at] : starts[end] - 1])
            at, left = 0, left - (end - at)
        return " ".join(pieces)


def _cut(passages: tuple[_Passage, ...], tokens: int) -> list[_Passage]:
    kept = []
    for passage in passages:
        if tokens <= 0:
            break
        kept.append(passage._replace(tokens=min(passage.tokens, tokens + _CUT_MARGIN)))
        tokens -= passage.tokens
    return kept


@cache
def _corpus() -> tuple[str, list[int]]:
    words = Random(0).choices(WORDS, k=_CORPUS_WORDS)
    return " ".join(words), [0, *accumulate(len(word) + 1 for word in words)]

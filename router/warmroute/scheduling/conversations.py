"""Live conversations, recognised by their blocks so that no client has to name them.

A worker's requests come and go by the second, but its conversations stay. Balancing those is
what lets each stay where its cache is.
"""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

from warmroute.scheduling.habits import Habits
from warmroute.scheduling.load import Load, Rest

_MAX_RESTING = 50_000
# A conversation has ended once it has rested well past what others did, within these bounds.
_REST_MARGIN = 1.25
_SHORTEST_REST, _LONGEST_REST = 60.0, 600.0
# Enough of a prompt's head to cover any system prompt and tool list.
_HEAD_BLOCKS = 4096
_SYSTEM_TOKENS = 32_768


@dataclass(slots=True, eq=False)
class Conversation:
    shared_tokens: int
    family: int | None
    # Of its last turn: the worker, the prompt's length, the part not shared, and the duration.
    home: Load | None = None
    length: int = 0
    tokens: int = 0
    turn_seconds: float = 0.0
    marks: tuple[int, ...] = ()

    def own(self, tokens: int) -> int:
        return max(tokens - self.shared_tokens, 1)


class Conversations:
    """Those of one model. Each is counted in its worker's `Load`, running or resting."""

    def __init__(self) -> None:
        self.habits = Habits()
        self._resting: OrderedDict[Conversation, float] = OrderedDict()
        self._by_mark: dict[int, Conversation] = {}
        # How many rest with each last mark, which is the opening where there is one.
        self._openings: dict[int, int] = {}
        # By first block: the newest conversation that began with it, and how that went on.
        self._families: dict[int, tuple[Conversation, Sequence[int]]] = {}

    def wake(self, keys: Sequence[int], block_size: int, opening: int, now: float) -> Conversation:
        """The resting conversation that this prompt continues, else a new one."""
        self._expire(now)
        if not opening or opening in self._openings:
            # After an edit to its history, only the opening message still identifies it.
            marks = chain(map(opening.__xor__, reversed(keys)), (opening,))
            mark = next(filter(self._by_mark.__contains__, marks), None)
            if mark is not None and (conversation := self.resume(mark, now)):
                return conversation
        self.habits.observe_new()
        return self._begin(keys, block_size)

    def run(self, conversation: Conversation, load: Load, tokens: int) -> None:
        conversation.home, conversation.tokens = load, conversation.own(tokens)
        conversation.length = tokens
        load.requests += 1
        load.tokens += conversation.tokens
        load.use_prefix(conversation.family, tokens - conversation.tokens, +1)

    def stop(self, conversation: Conversation, seconds: float) -> None:
        """Follow this with `rest` or `end`."""
        assert conversation.home
        conversation.turn_seconds = seconds
        conversation.home.requests -= 1
        conversation.home.tokens -= conversation.tokens
        shared = conversation.length - conversation.tokens
        conversation.home.use_prefix(conversation.family, shared, -1)

    def rest(
        self, conversation: Conversation, keys: Sequence[int], opening: int, now: float
    ) -> None:
        # The last block may hold the generation prompt, which the next turn can spell otherwise.
        marks = [key ^ opening for key in reversed(keys[-2:])]
        conversation.marks = (*marks, opening) if opening else tuple(marks)
        self.put_to_rest(conversation, now)

    def put_to_rest(self, conversation: Conversation, since: float) -> None:
        """Also for a conversation whose turn went through another replica."""
        assert conversation.home
        self._expire(since)
        # Nothing could tell this one from a twin with the same prompt, so they count as one.
        if conversation.marks and (twin := self._by_mark.get(conversation.marks[0])):
            self._end_rest(twin)
            self.end(twin)
        conversation.home.rests[conversation] = Rest(since, conversation.tokens)
        conversation.home.resting_tokens += conversation.tokens
        self._resting[conversation] = since
        self._by_mark.update(dict.fromkeys(conversation.marks, conversation))
        for opening in conversation.marks[-1:]:
            self._openings[opening] = self._openings.get(opening, 0) + 1

    def resume(self, mark: int, now: float) -> Conversation | None:
        """End the rest of the conversation with this mark, whichever replica has its next turn."""
        if conversation := self._by_mark.get(mark):
            self.habits.observe_return(now - self._resting[conversation], conversation.turn_seconds)
            self._end_rest(conversation)
        return conversation

    def end(self, conversation: Conversation) -> None:
        family = conversation.family
        if family in self._families and self._families[family][0] is conversation:
            del self._families[family]

    def _begin(self, keys: Sequence[int], block_size: int) -> Conversation:
        if not keys:
            return Conversation(0, None)
        sibling, other = self._families.get(keys[0], (None, ()))
        # Keys are chained, so two prompts agree up to some block and never again.
        shared = bisect_left(
            range(min(len(keys), len(other))), True, key=lambda at: keys[at] != other[at]
        )
        conversation = Conversation(shared * block_size, keys[0])
        # The first of a family could not know what it would share. A fork, which repeats
        # nearly all of its parent, leaves the parent to answer for that.
        if sibling and not sibling.shared_tokens and shared * block_size <= _SYSTEM_TOKENS:
            sibling.shared_tokens = shared * block_size
        self._families[keys[0]] = conversation, array("Q", keys[:_HEAD_BLOCKS])
        return conversation

    def _expire(self, now: float) -> None:
        longest = min(max(_REST_MARGIN * self.habits.long_rest, _SHORTEST_REST), _LONGEST_REST)
        while self._resting:
            conversation, since = next(iter(self._resting.items()))
            if now - since < longest and len(self._resting) < _MAX_RESTING:
                return
            self.habits.observe_end()
            self._end_rest(conversation)
            self.end(conversation)

    def _end_rest(self, conversation: Conversation) -> None:
        assert conversation.home
        del conversation.home.rests[conversation]
        conversation.home.resting_tokens -= conversation.tokens
        del self._resting[conversation]
        for opening in conversation.marks[-1:]:
            if others := self._openings.pop(opening) - 1:
                self._openings[opening] = others
        for mark in conversation.marks:
            if self._by_mark.get(mark) is conversation:
                del self._by_mark[mark]

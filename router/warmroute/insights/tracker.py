"""Finds the turn that a request follows, and what its client changed since.

An appended turn is recognised by one block key and its last few tokens. Bodies are parsed only when
that fails. One caller at a time.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import chain, islice
from random import Random

from xxhash import xxh3_64_intdigest

from warmroute.insights.causes import NO_BREAK, Cause, Finding
from warmroute.insights.helper import Helper, is_heavy
from warmroute.insights.identity import Identity
from warmroute.insights.judge import (
    Earlier,
    Glance,
    Ruling,
    Sent,
    glance,
    judge,
    judge_summary,
    shared_afresh,
)
from warmroute.insights.seen import Seen, Verdict
from warmroute.insights.sharing import could_share
from warmroute.insights.threads import Thread, Threads
from warmroute.prompt.encoder import Encoder
from warmroute.prompt.keys import TOKEN_BYTES, shared_tokens

_CANDIDATES = 6
_SEARCHED_THREADS = 256
# The turn before ends near the end of a prompt. Further up, a match is a file that both have read.
_SEARCHED_TOKENS = 32_768
# What may be done on the event loop, or in a thread without letting go of the GIL.
_PARSED_INLINE_BYTES = 32_768
_KEYS_AT_ONCE = 4096
_MAX_ENDINGS = 8
_MAX_OPENERS = 256
# All marks share one table. These keep their kinds apart.
_OF_OPENING, _OF_NAME, _OF_CONVERSATION = 1, 2, 3
_FORGOTTEN = Finding(Cause.UNKNOWN, "", "the previous request was no longer in memory")

Judge = Callable[[Sent, Identity, list[Earlier], Encoder | None], Ruling | None]


class Tracker:
    def __init__(self, max_bytes: int, helper: Helper, rng: Random) -> None:
        self.threads = Threads(max_bytes)
        self._helper = helper
        self._rng = rng
        # Generation prompts that a next turn was seen to spell otherwise.
        self._endings = [b""]
        # By tenant and client: the conversation that began last.
        self._openers: OrderedDict[tuple[int, str], int] = OrderedDict()

    def follow_quickly(self, seen: Seen) -> Verdict | None:
        """None if it takes `follow`, which may be slow."""
        identity, request = seen.identity, seen.request
        if identity.aside:
            return Verdict(identity.key if identity.name else self._rng.getrandbits(64), "side")
        if seen.follow_up:
            # Its history is on the worker, where no client can edit it.
            first = [] if identity.exclusive else self.threads.under(_chain_mark(seen))
            return Verdict(first[-1].conversation if first else self._new_id(seen), "next")
        if found := self._extended(seen, _KEYS_AT_ONCE):
            thread, shared = found
            if request.unedited or (thread.kept and thread.kept.unedited):
                return None
            return self._advance(seen, thread, NO_BREAK, shared)
        # A small first turn is not worth a hand-over to another thread.
        if len(request.raw) <= _PARSED_INLINE_BYTES and not self._kin(seen):
            plain = identity.name or glance((request.api, request.raw)) == Glance(lone=True)
            return self._begin(seen) if plain else None
        return None

    def follow(self, seen: Seen) -> Verdict:
        if found := self._extended(seen, len(seen.keys)):
            return self._advance(seen, found[0], NO_BREAK, found[1])
        identity, request, kin = seen.identity, seen.request, self._kin(seen)
        if identity.name and not kin:
            return self._begin(seen)
        first = Glance() if is_heavy([request.raw]) else glance((request.api, request.raw))
        packed = request.prompt.packed
        # A lone message that continues anything is its opening, and so finds it as kin.
        latest = packed[-_SEARCHED_TOKENS * TOKEN_BYTES :]
        carried_on = set() if first.lone else self.threads.ending_within(identity.key, latest)
        ranked = sorted(
            carried_on | kin,
            key=lambda thread: ((thread in carried_on) + (thread in kin), thread.visit.ended),
            reverse=True,
        )[:_CANDIDATES]
        ruled = self._ask(judge, seen, {t: _shared(t, packed) for t in ranked if t.kept})
        if ruled and ruled[1].continues:
            return self._carry_out(seen, *ruled)
        for thread in ranked:
            if not thread.kept and thread in kin and thread in carried_on:
                return self._advance(seen, thread, _FORGOTTEN, None)
        if first.summary and not identity.name:
            alike = self._with_most_in_common(identity.key, packed)
            if source := self._ask(judge_summary, seen, alike):
                return self._carry_out(seen, *source)
        if identity.exclusive:
            return self._branch(seen, identity.key)
        return self._branch(seen, ruled[0].conversation) if ruled else self._begin(seen)

    def _kin(self, seen: Seen) -> set[Thread]:
        return set(chain.from_iterable(self.threads.marked(_lasting_marks(seen))))

    def _extended(self, seen: Seen, reach: int) -> tuple[Thread, int] | None:
        """The longest thread that the request begins with, up to `reach` blocks from its end."""
        base = seen.identity.key ^ seen.opening
        kin = self.threads.under(base ^ _OF_OPENING)
        if not kin:
            return None
        if len(kin) == 1 and (shared := kin[0].shared_with(seen, self._endings)) is not None:
            return kin[0], shared
        for threads in self._by_tip(seen, base, reach):
            best: tuple[Thread, int] | None = None
            for thread in threads:
                if not (best and best[0].tokens > thread.tokens):
                    shared = thread.shared_with(seen, self._endings)
                    best = best if shared is None else (thread, shared)
            if best:
                return None if _overtaken(best[0], kin) else best
        return None

    def _by_tip(self, seen: Seen, base: int, reach: int) -> Iterator[list[Thread]]:
        """Those whose tips are blocks of the request, the last first."""
        keys = reversed(seen.keys)
        for _ in range(0, min(reach, len(seen.keys)), _KEYS_AT_ONCE):
            yield from self.threads.marked(map(base.__xor__, islice(keys, _KEYS_AT_ONCE)))
        if reach >= len(seen.keys):
            yield self.threads.under(base)

    def _with_most_in_common(self, owner: int, packed: bytes) -> dict[Thread, int]:
        newest = islice(self.threads.newest(), _SEARCHED_THREADS)
        shared = [(thread, _shared(thread, packed)) for thread in newest if thread.owner == owner]
        return dict(sorted(shared, key=lambda pair: -pair[1])[:_CANDIDATES])

    def _ask(
        self, ask: Judge, seen: Seen, shared: dict[Thread, int]
    ) -> tuple[Thread, Ruling] | None:
        """`shared` has the threads to choose from, with the tokens that each has in common."""
        earlier = [
            Earlier(
                (thread.kept.api, thread.kept.raw),
                thread.conversation,
                count,
                thread.tokens - count,
                thread.model == seen.model,
                thread.exact == seen.exact,
            )
            for thread, count in shared.items()
            if thread.kept
        ]
        if not earlier:
            return None
        sent, encoder = (seen.request.api, seen.request.raw), seen.encoder if seen.exact else None
        bodies = [sent[1], *(each.sent[1] for each in earlier)]
        ruling = self._helper.run(bodies, ask, sent, seen.identity, earlier, encoder)
        return (list(shared)[ruling.at], ruling) if ruling else None

    def _carry_out(self, seen: Seen, last: Thread, ruling: Ruling) -> Verdict:
        if ruling.respelled and ruling.shared is not None:
            ending = last.ending[(ruling.shared - last.tokens) * TOKEN_BYTES :]
            others = [known for known in self._endings[1:] if known != ending]
            self._endings = [b"", ending, *others][:_MAX_ENDINGS]
        # A copy from the helper is equal to NO_BREAK, but is not it.
        finding = NO_BREAK if ruling.finding == NO_BREAK else ruling.finding
        return self._advance(seen, last, finding, ruling.shared, replace=not ruling.twin)

    def _advance(
        self, seen: Seen, last: Thread, finding: Finding, shared: int | None, replace: bool = True
    ) -> Verdict:
        old, new, unedited = last.kept, seen.request, None
        if old and (old.unedited or new.unedited):
            before, after = ((kept.api, kept.unedited or kept.raw) for kept in (old, new))
            bodies = before[1], after[1]
            unedited = self._helper.run(bodies, shared_afresh, before, after, seen.encoder)
        if replace:
            self.threads.remove(last)
        self._add(seen, last.conversation)
        if shared is not None and not seen.exact:
            shared = shared * last.visit.prompt_tokens // max(last.tokens, 1)
        return Verdict(last.conversation, "next", finding, last.visit, shared, unedited)

    def _branch(self, seen: Seen, conversation: int) -> Verdict:
        self._add(seen, conversation)
        return Verdict(conversation, "side")

    def _begin(self, seen: Seen) -> Verdict:
        conversation = self._new_id(seen)
        self._add(seen, conversation)
        family = seen.identity.tenant, seen.identity.client
        others = self.threads.under(self._openers.pop(family, 0) ^ _OF_CONVERSATION)
        self._openers[family] = conversation
        if len(self._openers) > _MAX_OPENERS:
            self._openers.popitem(last=False)
        shareable = 0
        if others and seen.exact and others[-1].model == seen.model and (kept := others[-1].kept):
            shareable = could_share(kept.prompt, seen.request.prompt)
        return Verdict(conversation, "first", shareable=shareable)

    def _add(self, seen: Seen, conversation: int) -> None:
        thread, marks = Thread(seen, conversation), _lasting_marks(seen)
        marks += (thread.owner ^ seen.opening ^ thread.tip, conversation ^ _OF_CONVERSATION)
        if seen.chain:
            marks.append(_chain_mark(seen))
        self.threads.add(thread, marks)

    def _new_id(self, seen: Seen) -> int:
        """Where there is anything to go by, every replica comes to the same one."""
        if seen.identity.exclusive:
            return seen.identity.key
        return _chain_mark(seen) if seen.chain else self._rng.getrandbits(64)


def _lasting_marks(seen: Seen) -> list[int]:
    """Marks that outlast edits: the opening message, and the conversation's name."""
    key = seen.identity.key
    opening = key ^ seen.opening ^ _OF_OPENING
    return [opening, key ^ _OF_NAME] if seen.identity.name else [opening]


def _chain_mark(seen: Seen) -> int:
    return xxh3_64_intdigest(seen.chain.encode(), seen.identity.key)


def _overtaken(thread: Thread, kin: list[Thread]) -> bool:
    """Its conversation has gone further since, so the request may be an edit of that."""
    return any(
        other.conversation == thread.conversation
        and other.tokens > thread.tokens
        and other.visit.ended > thread.visit.ended
        for other in kin
    )


def _shared(thread: Thread, packed: bytes) -> int:
    assert thread.kept
    return shared_tokens(thread.kept.prompt.packed, packed)

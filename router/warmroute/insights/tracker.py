"""Finds the turn that a request follows, and what its client changed since.

An appended turn is found by its block keys and confirmed by comparing tokens. Bodies are parsed
only when that fails. One caller at a time.
"""

from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from random import Random
from typing import Literal, NamedTuple

import msgspec

from warmroute.api import Api
from warmroute.insights import relation
from warmroute.insights.causes import NO_BREAK, Cause, Finding
from warmroute.insights.diagnosis import ENDING_TOKENS, diagnose
from warmroute.insights.history import Alignment
from warmroute.insights.identity import Identity
from warmroute.insights.outline import Outline, outline
from warmroute.insights.sharing import could_share
from warmroute.insights.threads import Kept, Thread, Threads, Visit, ending_of
from warmroute.prompt.encoder import MALFORMED, Encoder
from warmroute.prompt.errors import Unsupported
from warmroute.prompt.keys import TOKEN_BYTES, shared_tokens

_CANDIDATES = 6
_SEARCHED_THREADS = 256
_PARSED_INLINE_BYTES = 32_768
_MAX_ENDINGS = 8
_MAX_OPENERS = 256
# All marks share one table. These keep their kinds apart.
_OF_OPENING, _OF_NAME, _OF_CONVERSATION = 1, 2, 3

# A side request is a fork, a sub-agent or any other that leaves the last turn behind.
Kind = Literal["first", "next", "side"]


@dataclass(frozen=True, slots=True)
class Seen:
    """A request whose prompt a worker has computed."""

    identity: Identity
    request: Kept
    model: tuple[str, str | None]
    exact: bool
    keys: Sequence[int]
    opening: int
    visit: Visit
    encoder: Encoder | None


class Verdict(NamedTuple):
    """Counts are in the worker's tokens."""

    conversation: int
    kind: Kind
    finding: Finding = NO_BREAK
    previous: Visit | None = None
    # Leading tokens in common with the previous turn; None if they cannot be compared.
    shared: int | None = None
    # For a first turn: how far it could share another conversation's prefix.
    shareable: int = 0
    # What `shared` would have been without the stabiliser.
    shared_unedited: int | None = None


class Tracker:
    def __init__(self, max_bytes: int, rng: Random) -> None:
        self.threads = Threads(max_bytes)
        self._rng = rng
        # Generation prompts that a next turn was seen to spell otherwise.
        self._endings = [b""]
        # By tenant and client: the conversation that began last.
        self._openers: OrderedDict[tuple[int, str], int] = OrderedDict()

    def follow_quickly(self, seen: Seen) -> Verdict | None:
        """None if it takes `follow`, which may be slow."""
        identity, request = seen.identity, seen.request
        if identity.aside:
            return Verdict(identity.key if identity.name else self._new_id(), "side")
        if found := self._extended(seen):
            thread, shared = found
            if request.unedited or (thread.kept and thread.kept.unedited):
                return None
            return self._advance(seen, thread, NO_BREAK, shared)
        if not any(self.threads.marked(self._kin(seen))) and _plainly_new(request):
            return self._begin(seen)
        return None

    def follow(self, seen: Seen) -> Verdict:
        if found := self._extended(seen):
            return self._advance(seen, found[0], NO_BREAK, found[1])
        identity = seen.identity
        after = _outline(seen.request)
        kin = set(chain.from_iterable(self.threads.marked(self._kin(seen))))
        # A lone message that continues anything is its opening, and so finds it as kin.
        lone = after and len(after.history) == 1 and after.api is not Api.COMPLETIONS
        carried_on = (
            set() if lone else self.threads.ending_within(identity.key, seen.request.packed)
        )
        ranked = sorted(
            carried_on | kin,
            key=lambda thread: ((thread in carried_on) + (thread in kin), thread.visit.ended),
            reverse=True,
        )[:_CANDIDATES]
        # With `previous_response_id` the history is on the worker, where no client can edit it.
        if after and after.body.get("previous_response_id") and identity.exclusive:
            return Verdict(identity.key, "next")
        pairs = [
            (thread, Alignment(before, after))
            for thread in ranked
            if after and thread.kept and (before := _outline(thread.kept))
        ]
        if going_on := [pair for pair in pairs if relation.continues(pair[1], identity)]:
            return self._compare(seen, *max(going_on, key=lambda pair: _closeness(seen, *pair)))
        for thread in ranked:
            if not thread.kept and thread in kin and thread in carried_on:
                finding = Finding(Cause.UNKNOWN, "", "the previous request was no longer in memory")
                return self._advance(seen, thread, finding, None)
        summary = (
            after if after and not identity.name and relation.opens_with_summary(after) else None
        )
        if summary and (source := self._summarised(seen, summary)):
            return self._compare(seen, *source)
        if identity.exclusive and kin:
            return self._begin(seen, identity.key)
        return self._begin(
            seen, next((t.conversation for t, a in pairs if relation.shares_a_past(a)), None)
        )

    def _kin(self, seen: Seen) -> list[int]:
        """Marks that outlast edits: the opening message, and the conversation's name."""
        key = seen.identity.key
        return [key ^ seen.opening ^ _OF_OPENING, *([key ^ _OF_NAME] if seen.identity.name else [])]

    def _extended(self, seen: Seen) -> tuple[Thread, int] | None:
        packed, base = seen.request.packed, seen.identity.key ^ seen.opening
        for threads in self.threads.marked(chain(map(base.__xor__, reversed(seen.keys)), [base])):
            best: tuple[Thread, int] | None = None
            for thread in threads:
                if thread.model == seen.model and not (best and best[0].tokens > thread.tokens):
                    shared = thread.shared_with(packed, self._endings)
                    best = best if shared is None else (thread, shared)
            if best:
                return None if self._overtaken(best[0], base ^ _OF_OPENING) else best
        return None

    def _overtaken(self, thread: Thread, mark: int) -> bool:
        """Its conversation has gone further since, so the request may be an edit of that."""
        return any(
            other.conversation == thread.conversation
            and other.tokens > thread.tokens
            and other.visit.ended > thread.visit.ended
            for others in self.threads.marked([mark])
            for other in others
        )

    def _summarised(self, seen: Seen, summary: Outline) -> tuple[Thread, Alignment] | None:
        """A summary that keeps nothing is known by its head, if only one conversation has that."""
        shared = {
            thread: shared_tokens(thread.kept.packed, seen.request.packed)
            for thread in islice(self.threads.newest(), _SEARCHED_THREADS)
            if thread.kept and thread.owner == seen.identity.key
        }
        pairs = [
            (thread, aligned)
            for thread in sorted(shared, key=lambda thread: -shared[thread])[:_CANDIDATES]
            if thread.kept and (before := _outline(thread.kept))
            if relation.could_be_summarised(aligned := Alignment(before, summary))
        ]
        return pairs[0] if len({thread.conversation for thread, _ in pairs}) == 1 else None

    def _compare(self, seen: Seen, thread: Thread, aligned: Alignment) -> Verdict:
        assert thread.kept
        shared: int | None
        if thread.model != seen.model:
            finding, shared = Finding(Cause.MODEL, "model", "the model or adapter changed"), 0
        elif thread.exact != seen.exact:
            finding, shared = NO_BREAK, None
        else:
            shared = shared_tokens(thread.kept.packed, seen.request.packed)
            lost = thread.tokens - shared
            finding = diagnose(aligned, lost, seen.encoder if seen.exact else None)
            if finding is NO_BREAK and not aligned.edited and 0 < lost <= ENDING_TOKENS:
                ending = thread.kept.packed[shared * TOKEN_BYTES :]
                others = [known for known in self._endings[1:] if known != ending]
                self._endings = [b"", ending, *others][:_MAX_ENDINGS]
        # The same history under another head may be a twin, whose original will be back.
        # So may one under quite other instructions, such as a request for a title.
        twin = finding is not NO_BREAK and not aligned.edited
        twin = twin and not (aligned.grown and relation.same_instructions(aligned))
        return self._advance(seen, thread, finding, shared, replace=not twin)

    def _advance(
        self, seen: Seen, last: Thread, finding: Finding, shared: int | None, replace: bool = True
    ) -> Verdict:
        unedited = _shared_unedited(last.kept, seen)
        if replace:
            self.threads.remove(last)
        self._add(seen, last.conversation)
        if shared is not None and not seen.exact:
            shared = shared * last.visit.prompt_tokens // max(last.tokens, 1)
        return Verdict(last.conversation, "next", finding, last.visit, shared, 0, unedited)

    def _begin(self, seen: Seen, within: int | None = None) -> Verdict:
        identity = seen.identity
        if within is not None:
            self._add(seen, within)
            return Verdict(within, "side")
        thread = self._add(seen, identity.key if identity.exclusive else self._new_id())
        family = identity.tenant, identity.client
        others = next(self.threads.marked([self._openers.pop(family, 0) ^ _OF_CONVERSATION]), [])
        self._openers[family] = thread.conversation
        if len(self._openers) > _MAX_OPENERS:
            self._openers.popitem(last=False)
        shareable = 0
        if others and seen.exact and others[-1].model == seen.model and (kept := others[-1].kept):
            shareable = could_share(kept.packed, seen.request.packed)
        return Verdict(thread.conversation, "first", shareable=shareable)

    def _add(self, seen: Seen, conversation: int) -> Thread:
        packed, key = seen.request.packed, seen.identity.key
        base = key ^ seen.opening
        # The last block may hold the generation prompt, so the one before it is a mark too.
        tips = [*([0] if len(seen.keys) < 2 else []), *seen.keys[-2:]]
        marks = {*map(base.__xor__, tips), *self._kin(seen), conversation ^ _OF_CONVERSATION}
        thread = Thread(
            key,
            conversation,
            seen.model,
            seen.exact,
            seen.visit,
            len(packed) // TOKEN_BYTES,
            ending_of(packed),
            marks,
            seen.request,
        )
        self.threads.add(thread)
        return thread

    def _new_id(self) -> int:
        return self._rng.getrandbits(64)


def _plainly_new(request: Kept) -> bool:
    """A small first turn, which is not worth a hand-over to another thread."""
    if len(request.raw) > _PARSED_INLINE_BYTES or request.api is Api.COMPLETIONS:
        return False
    parsed = _outline(request)
    return bool(parsed and len(parsed.history) == 1 and not relation.opens_with_summary(parsed))


def _closeness(seen: Seen, thread: Thread, aligned: Alignment) -> tuple[int, ...]:
    assert thread.kept
    shared = shared_tokens(thread.kept.packed, seen.request.packed)
    return aligned.same, shared, aligned.grown, relation.carried(aligned)


def _outline(request: Kept) -> Outline | None:
    with suppress(*MALFORMED):
        return outline(request.api, msgspec.json.decode(request.raw))
    return None


def _shared_unedited(last: Kept | None, seen: Seen) -> int | None:
    if last and seen.encoder and (last.unedited or seen.request.unedited):
        with suppress(Unsupported):
            old, new = (
                seen.encoder.encode(kept.api, msgspec.json.decode(kept.unedited or kept.raw)).packed
                for kept in (last, seen.request)
            )
            shared = shared_tokens(old, new)
            return shared if len(old) // TOKEN_BYTES - shared > ENDING_TOKENS else None
    return None

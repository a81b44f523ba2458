"""Parses a request that extends no earlier one, and rules on which it continues and how.

Arguments and results are plain values, so that this can run in the helper process.
"""

from contextlib import suppress
from typing import NamedTuple

import msgspec

from warmroute.api import Api
from warmroute.insights import relation
from warmroute.insights.causes import NO_BREAK, Cause, Finding
from warmroute.insights.diagnosis import ENDING_TOKENS, diagnose
from warmroute.insights.history import Alignment
from warmroute.insights.identity import Identity
from warmroute.insights.outline import Outline, outline
from warmroute.prompt.encoder import MALFORMED, Encoder
from warmroute.prompt.errors import Unsupported
from warmroute.prompt.keys import shared_tokens

# A body as it arrived.
Sent = tuple[Api, bytes]


class Earlier(NamedTuple):
    """A request that the one in question may continue."""

    sent: Sent
    conversation: int
    shared: int
    lost: int
    same_model: bool
    # Whether the tokens of both are exact, or those of both are stand-ins.
    comparable: bool


class Ruling(NamedTuple):
    # Which of the earlier requests.
    at: int
    # If false, it only shares a past with that one.
    continues: bool = True
    finding: Finding = NO_BREAK
    shared: int | None = None
    # The earlier request may be back, so it should be kept too.
    twin: bool = False
    # Only the generation prompt changed, which this request spells otherwise.
    respelled: bool = False


class Glance(NamedTuple):
    """What the first messages show."""

    lone: bool = False
    summary: bool = False


def glance(sent: Sent) -> Glance:
    if sent[0] is Api.COMPLETIONS:
        return Glance()
    start = _outline(sent, most=2)
    return (
        Glance(len(start.history) == 1, relation.opens_with_summary(start)) if start else Glance()
    )


def judge(
    sent: Sent, identity: Identity, earlier: list[Earlier], encoder: Encoder | None
) -> Ruling | None:
    pairs = _aligned(sent, earlier)
    if going_on := [at for at, pair in pairs.items() if relation.continues(pair, identity)]:
        at = max(going_on, key=lambda at: _closeness(earlier[at], pairs[at]))
        return _rule(at, earlier[at], pairs[at], encoder)
    past = (at for at, pair in pairs.items() if relation.shares_a_past(pair))
    return next((Ruling(at, continues=False) for at in past), None)


def judge_summary(
    sent: Sent, _: Identity, earlier: list[Earlier], encoder: Encoder | None
) -> Ruling | None:
    """A summary that keeps nothing is known by its head, if only one conversation has that."""
    pairs = _aligned(sent, earlier)
    fitting = [at for at, pair in pairs.items() if relation.could_be_summarised(pair)]
    if len({earlier[at].conversation for at in fitting}) != 1:
        return None
    return _rule(fitting[0], earlier[fitting[0]], pairs[fitting[0]], encoder)


def shared_afresh(before: Sent, after: Sent, encoder: Encoder | None) -> int | None:
    """Tokenizes both. How many tokens they share, or None if that would be no break."""
    if encoder:
        with suppress(Unsupported):
            old, new = (
                encoder.encode(api, msgspec.json.decode(raw)) for api, raw in (before, after)
            )
            shared = shared_tokens(old.packed, new.packed)
            return shared if old.token_count - shared > ENDING_TOKENS else None
    return None


def _aligned(sent: Sent, earlier: list[Earlier]) -> dict[int, Alignment]:
    if not (after := _outline(sent)):
        return {}
    outlines = enumerate(_outline(each.sent, like=after) for each in earlier)
    return {at: Alignment(before, after) for at, before in outlines if before}


def _closeness(last: Earlier, aligned: Alignment) -> tuple[int, ...]:
    return aligned.same, last.shared, aligned.grown, relation.carried(aligned)


def _rule(at: int, last: Earlier, aligned: Alignment, encoder: Encoder | None) -> Ruling:
    if not last.same_model:
        finding, shared = Finding(Cause.MODEL, "model", "the model or adapter changed"), 0
    elif not last.comparable:
        return Ruling(at)
    else:
        finding, shared = diagnose(aligned, last.lost, encoder), last.shared
    if aligned.edited:
        return Ruling(at, True, finding, shared)
    if finding is NO_BREAK:
        return Ruling(at, shared=shared, respelled=0 < last.lost <= ENDING_TOKENS)
    # The same history under another head may be a twin, whose original will be back.
    # So may one under quite other instructions, such as a request for a title.
    twin = not (aligned.grown and relation.same_instructions(aligned))
    return Ruling(at, True, finding, shared, twin)


def _outline(sent: Sent, most: int | None = None, like: Outline | None = None) -> Outline | None:
    with suppress(*MALFORMED):
        return outline(sent[0], msgspec.json.decode(sent[1]), most, like)
    return None

"""Why a turn ran where it did, and whether the fleet lost a prefix that the client had kept."""

import math
from typing import NamedTuple

from warmroute.insights.causes import Cause, Finding
from warmroute.insights.records import Candidate, rounded
from warmroute.insights.seen import Visit
from warmroute.scheduling.request import Ticket

_RIVALS = 3

REASONS = {
    "only": "It was the only worker in rotation.",
    "warmest": "It held the most of this prompt.",
    "tied": "No worker held more of this prompt, and it had the lowest estimated delay.",
    "busy": "Another worker held more of this prompt, but its load outweighed that.",
    "round-robin": "It was next in turn: the policy is round-robin.",
    "least-requests": "It had the fewest requests: the policy is least-requests.",
}


class Home(NamedTuple):
    """The previous turn's worker as it is now."""

    visit: Visit
    restarted: bool
    # What it held of this prompt, or None if it was out of rotation.
    held: int | None


def choice_of(ticket: Ticket, policy: str) -> tuple[str, list[Candidate]]:
    targets, scores = ticket.choice.targets, ticket.scores
    held = [match.cached_tokens for match in ticket.choice.matches]
    chosen, warmest = targets.index(ticket.target), max(held)
    if len(targets) == 1:
        reason = "only"
    elif policy in REASONS:
        reason = policy
    elif held[chosen] < warmest:
        reason = "busy"
    else:
        reason = "warmest" if held.count(warmest) == 1 else "tied"
    best = sorted(range(len(targets)), key=scores.__getitem__)[:_RIVALS]
    return reason, [
        Candidate(targets[n].name, rounded(scores[n]) if scores[n] < math.inf else None, held[n])
        for n in dict.fromkeys((chosen, *best, held.index(warmest)))
    ]


def blame(home: Home, worker: str, cached: int, block_size: int) -> Finding:
    """For a turn that kept its prefix, of which `worker` had only `cached` tokens."""
    last = home.visit.worker
    if home.restarted:
        return Finding(Cause.WORKER_RESTART, "", f"{last} restarted since the previous turn")
    if last == worker or (home.held is not None and home.held <= cached + block_size):
        return Finding(Cause.EVICTION, "", f"{last} had evicted the prefix")
    why = "was out of rotation" if home.held is None else "still held the prefix"
    return Finding(Cause.MIGRATION, "", f"moved to {worker}; {last} {why}")

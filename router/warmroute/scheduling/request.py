"""A request on its way through the scheduler."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from warmroute.index.cache import Claim
from warmroute.index.view import Match
from warmroute.prompt.prompt import Prompt
from warmroute.scheduling.conversations import Conversation
from warmroute.scheduling.load import Prefill, Write
from warmroute.scheduling.policies import Choice
from warmroute.scheduling.target import Target
from warmroute.scheduling.transfer import Plan


@dataclass(frozen=True, slots=True)
class Job:
    model: str
    prompt: Prompt
    adapter: str | None = None
    salt: str | None = None
    # Equal for all turns of a conversation, and 0 if unknown. Only ever a hint.
    opening: int = 0
    streamed: bool = True
    # Jobs with one hint prefer one worker, other things being about equal. 0 is no hint.
    hint: int = 0
    # While held, tenants take turns, and a lower priority goes first.
    tenant: str = ""
    priority: int = 0


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int | None
    output_tokens: int


@dataclass(slots=True, eq=False)
class Ticket:
    """A placed request. It must be released exactly once."""

    job: Job
    target: Target
    match: Match
    plan: Plan
    # Why this target: what the policy saw, and its score for each of `choice.targets`.
    choice: Choice
    scores: Sequence[float]
    conversation: Conversation
    claim: Claim
    prefill: Prefill
    load: Prefill | None
    write: Write | None
    # The most that the worker may load from lower tiers, or None for no limit.
    max_load_tokens: int | None
    queued: bool
    first_token_at: float | None = None
    prefill_seconds: float = 0.0

    @property
    def cached_tokens(self) -> int:
        """What we expect the worker to report."""
        return self.plan.reused_tokens


@dataclass(slots=True, eq=False)
class Request:
    """A submitted job. It is held for as long as it has no ticket."""

    job: Job
    targets: tuple[Target, ...]
    conversation: Conversation
    arrived: float
    # Those of the targets that were looked at, and what each held then.
    offered: Sequence[Target]
    matches: Sequence[Match]
    matched_at: float
    # Its place among those held.
    rank: float = 0.0
    ticket: Ticket | None = None

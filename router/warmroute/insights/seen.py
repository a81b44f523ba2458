"""A turn as the tracker is shown it, and what the tracker makes of it.

Each turn makes all of these, so they are structs, which cost a fifth of what named tuples do.
"""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from warmroute.api import Api
from warmroute.insights.causes import NO_BREAK, Finding
from warmroute.insights.identity import Identity
from warmroute.prompt.encoder import Encoder
from warmroute.prompt.prompt import Prompt

# A side request is a fork, a sub-agent or any other that leaves the last turn behind.
Kind = Literal["first", "next", "side"]


class Visit(Struct, gc=False):
    """Where a request ran, and the counts that its worker reported."""

    worker: str
    engine_started: float | None
    prompt_tokens: int
    arrived: float
    ended: float


class Kept(Struct, gc=False):
    """All that a diagnosis needs. It stays on this machine."""

    api: Api
    raw: bytes
    prompt: Prompt
    # The client's own bytes, if the stabiliser changed them.
    unedited: bytes | None
    # Of all these, in bytes.
    size: int


class Seen(Struct):
    """A request whose prompt a worker has computed."""

    identity: Identity
    request: Kept
    model: tuple[str, str | None]
    exact: bool
    tokens: int
    keys: Sequence[int]
    block_size: int
    opening: int
    # The first response of its `previous_response_id` chain, and whether it follows another.
    chain: str
    follow_up: bool
    visit: Visit
    encoder: Encoder | None


class Verdict(Struct, gc=False):
    """Counts are in the worker's tokens."""

    conversation: int
    kind: Kind
    finding: Finding = NO_BREAK
    previous: Visit | None = None
    # Leading tokens in common with the previous turn; None if they cannot be compared.
    shared: int | None = None
    # What `shared` would have been without the stabiliser.
    shared_unedited: int | None = None
    # For a first turn: how far it could share another conversation's prefix.
    shareable: int = 0

"""The shape of a run of agent conversations."""

from dataclasses import dataclass

from warmroute.api import Api


@dataclass(frozen=True, slots=True)
class Workload:
    """Sizes are in words, which are about a token each. Times are in seconds."""

    conversations: int = 32
    turns: int = 6
    system_tokens: int = 8000  # System prompt and tools, shared by all conversations.
    opening_tokens: int = 1000  # Each conversation's own first message.
    turn_tokens: int = 300  # Each later tool result or user message.
    reply_tokens: int = 32
    start_spread: float = 1.0  # Conversations begin at random moments within this time.
    pause: tuple[float, float] = (0.05, 0.3)  # Between a reply and the next turn.
    concurrency: int | None = None  # Most requests in flight; waiting for a slot is not timed.
    seed: int = 0  # Another seed shares no text, so it finds the caches cold.
    cache_salt: str | None = None  # A new salt finds them cold with the same text.
    api: Api | str = Api.CHAT
    tools: bool = True
    stream: bool = True

    def __post_init__(self) -> None:
        if self.api not in (Api.CHAT, Api.MESSAGES, Api.RESPONSES):
            raise ValueError(f"api must be chat, messages or responses, not '{self.api}'")
        for name in ("conversations", "turns", "opening_tokens", "turn_tokens", "reply_tokens"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1")
        if self.concurrency is not None and self.concurrency < 1:
            raise ValueError("concurrency must be at least 1, or None for no limit")

"""What the rest of the router knows about a request's prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from warmroute.prompt.keys import TOKEN_BYTES, chain_keys


class Prompt(Protocol):
    @property
    def token_count(self) -> int: ...

    @property
    def exact(self) -> bool:
        """False for stand-in tokens, which no worker's events will ever confirm."""

    @property
    def packed(self) -> bytes:
        """All token ids, as `pack_tokens` gives them."""

    def keys(self, root: int, block_size: int) -> Sequence[int]:
        """The chained key of each full block."""


@dataclass(frozen=True, slots=True)
class WholePrompt:
    """A prompt that arrived in one piece, so nothing of it is cached."""

    packed: bytes
    exact: bool = True

    @property
    def token_count(self) -> int:
        return len(self.packed) // TOKEN_BYTES

    def keys(self, root: int, block_size: int) -> Sequence[int]:
        return chain_keys(root, self.packed, block_size)

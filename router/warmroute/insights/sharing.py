"""Prefix that two conversations would share but for a small difference early in their prompts."""

from warmroute.prompt.keys import TOKEN_BYTES, shared_tokens
from warmroute.prompt.prompt import Prompt

_PROBE_TOKENS = 16
_PROBE_OFFSETS = (32, 128, 512)
_SEARCH_TOKENS = 2048
_LEAST_TOKENS = 128
# Runs are followed no further, which keeps the copies short.
_MOST_BYTES = 4 << 20


def could_share(earlier: Prompt, prompt: Prompt) -> int:
    """Where in `prompt` a run ends that follows the first difference in both; else 0."""
    # However long the earlier one has grown, no run reaches further into it than this.
    other, packed = earlier.between(0, prompt.token_count + _SEARCH_TOKENS), prompt.packed
    differs = shared_tokens(other, packed)
    for offset in _PROBE_OFFSETS:
        start = (differs + offset) * TOKEN_BYTES
        probe = other[start : start + _PROBE_TOKENS * TOKEN_BYTES]
        found = packed.find(probe, differs * TOKEN_BYTES, start + _SEARCH_TOKENS * TOKEN_BYTES)
        if probe and found >= 0 and found % TOKEN_BYTES == 0:
            rests = other[start : start + _MOST_BYTES], packed[found : found + _MOST_BYTES]
            run = shared_tokens(*rests)
            if run >= _LEAST_TOKENS:
                return found // TOKEN_BYTES + run
    return 0

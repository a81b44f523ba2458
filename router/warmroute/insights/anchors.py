"""Hashes of about every 16th run of tokens, chosen by content, so wherever the run lies."""

from collections.abc import Iterator

import numpy as np

from warmroute.prompt.keys import TOKEN_BYTES

_WINDOW_TOKENS = 24
_BELOW = np.uint64(2**64 // 16)
_MIX = np.uint64(0x9E3779B97F4A7C15)
# A piece stays in the processor's cache, and the work on its anchors holds the GIL only briefly.
_PIECE_TOKENS = 16_384


def anchors(packed: bytes, seed: int) -> Iterator[list[int]]:
    """In order, a piece of the prompt at a time. Those of different seeds are different."""
    tokens = np.frombuffer(packed, np.uint32)
    for start in range(0, len(packed) // TOKEN_BYTES - _WINDOW_TOKENS, _PIECE_TOKENS):
        mixed = (tokens[start : start + _PIECE_TOKENS + _WINDOW_TOKENS] + _MIX) * _MIX
        mixed ^= mixed >> np.uint64(29)
        sums = (mixed * _MIX).cumsum()
        windows = sums[_WINDOW_TOKENS:] - sums[:-_WINDOW_TOKENS]
        yield (windows[windows < _BELOW] ^ np.uint64(seed)).tolist()

"""Block keys: xxh3 over (parent key, token ids), rooted in model, adapter and salt.

Requests and vLLM's events both go through these functions, so vLLM's own hashes stay opaque.
Keys are stored in Redis: a change here needs a new record format version.
"""

from array import array
from collections.abc import Iterable
from struct import Struct

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

TOKEN_BYTES = 4


def pack_tokens(token_ids: Iterable[int]) -> bytes:
    return array("I", token_ids).tobytes()


def shared_tokens(first: bytes, second: bytes) -> int:
    """The length of the common prefix of two packed prompts."""
    count = min(len(first), len(second)) // TOKEN_BYTES
    differs = np.frombuffer(first, np.uint32, count) != np.frombuffer(second, np.uint32, count)
    return int(differs.argmax()) if differs.any() else count


def root_key(model: str, adapter: str | None = None, salt: str | None = None) -> int:
    """The parent of a prompt's first block."""
    return xxh3_64_intdigest(msgspec.json.encode((model, adapter, salt)))


def chain_keys(parent: int, packed: bytes, block_size: int) -> list[int]:
    """One key for each full block of packed tokens; a partial last block has none."""
    step = block_size * TOKEN_BYTES
    # Not `struct.unpack`, which would keep a hundred formats, each as long as a prompt.
    blocks = Struct(f"{step}s" * (len(packed) // step)).unpack_from(packed)
    return [parent := xxh3_64_intdigest(block, parent) for block in blocks]

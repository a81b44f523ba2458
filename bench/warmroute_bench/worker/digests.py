"""Block hashes as vLLM makes them with `sha256_cbor` and PYTHONHASHSEED=0.

vllm-router does not read the tokens in events. It computes these hashes of each request itself,
so it finds no hit under any others.
"""

from functools import cache
from hashlib import sha256

from warmroute_bench.worker.jobs import Job

_NUMBER, _BYTES, _TEXT, _LIST = 0x00, 0x40, 0x60, 0x80
_NULL = b"\xf6"


def _head(kind: int, size: int) -> bytes:
    """CBOR begins each item with its kind and its value or length, in the fewest bytes."""
    if size < 24:
        return bytes([kind + size])
    power = (size > 0xFF) + (size > 0xFFFF)
    return bytes([kind + 24 + power]) + size.to_bytes(1 << power)


@cache
def _token(token_id: int) -> bytes:
    return _head(_NUMBER, token_id)


_ROOT = sha256(_head(_TEXT, 1) + b"0").digest()


class Digests:
    """By the engine's keys. They stay after an eviction, since a tier may name the block again."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._opening = _head(_LIST, 3) + _head(_BYTES, len(_ROOT))
        self._known: dict[int, bytes] = {}

    def __getitem__(self, key: int) -> bytes:
        return self._known[key]

    def learn(self, job: Job, stop: int) -> None:
        """Those of the job's first `stop` blocks."""
        start, size = stop, self._block_size
        while start and job.keys[start - 1] not in self._known:
            start -= 1
        digest = self._known[job.keys[start - 1]] if start else _root(job)
        length = _head(_LIST, size)
        for position in range(start, stop):
            tokens = map(_token, job.token_ids(position * size, (position + 1) * size))
            digest = sha256(b"".join([self._opening, digest, length, *tokens, _NULL])).digest()
            self._known[job.keys[position]] = digest


def _root(job: Job) -> bytes:
    """An adapter or a salt keeps hashes apart, though not in the way that vLLM does."""
    extra = job.adapter, job.options.cache_salt
    return sha256(repr(extra).encode()).digest() if any(extra) else _ROOT

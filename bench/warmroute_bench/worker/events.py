"""The engine's cache changes as vLLM's KV events."""

import hashlib
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import cast

import msgspec

from warmroute.api import Body
from warmroute_bench.engine import Event, Medium, Removed, Stored
from warmroute_bench.worker.config import WorkerConfig
from warmroute_bench.worker.jobs import Job

WINDOW_BLOCKS = 2


class EventEncoder:
    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        # A hybrid worker puts its window group first, since nothing promises otherwise.
        self._full_group = 1 if config.hybrid else 0
        self._in_window_group: Counter[int] = Counter()

    def batch(self, events: Sequence[Event]) -> bytes:
        wire: list[Body] = []
        for event in events:
            if isinstance(event, Stored):
                wire += (
                    self._stored(event) if event.medium is Medium.GPU else self._offloaded(event)
                )
            elif isinstance(event, Removed):
                wire += self._removed(event)
            else:
                self._in_window_group.clear()
                wire.append({"type": "AllBlocksCleared"})
        return msgspec.msgpack.encode([time.time(), wire, 0])

    def _blocks(self, job: Job, start: int, keys: Sequence[int], medium: Medium) -> Body:
        size = self._config.block_size
        return {
            "type": "BlockStored",
            "block_hashes": [self._hash(key) for key in keys],
            "parent_block_hash": self._hash(job.keys[start - 1]) if start else None,
            "token_ids": job.token_ids(start * size, (start + len(keys)) * size),
            "block_size": size,
            "lora_id": self._config.adapters.index(job.adapter) + 1 if job.adapter else None,
            "medium": medium,
            "lora_name": job.adapter,
            "group_idx": self._full_group,
            "kv_cache_spec_kind": "full_attention",
        }

    def _offloaded(self, event: Stored) -> Iterator[Body]:
        """A tier announces each block by itself, and without extra keys."""
        for position, key in enumerate(event.keys, event.start):
            stored = self._blocks(cast(Job, event.request), position, [key], event.medium)
            if event.medium is Medium.POOL and not self._config.pool_as_fs:
                stored["locality"] = "REMOTE"
            yield stored

    def _stored(self, event: Stored) -> Iterator[Body]:
        job, start, keys = cast(Job, event.request), event.start, event.keys
        size = self._config.block_size
        adapter = [job.adapter] if job.adapter else []
        extra_keys = [adapter or None] * len(keys)
        if start == 0 and job.options.cache_salt:
            extra_keys[0] = [*adapter, job.options.cache_salt]
        stored = self._blocks(job, start, keys, Medium.GPU) | {"extra_keys": extra_keys}
        if job.options.session_id:
            stored["session_id"] = job.options.session_id
        if self._config.hybrid:
            self._in_window_group.update(keys[-WINDOW_BLOCKS:])
            yield {
                **stored,
                "block_hashes": stored["block_hashes"][-WINDOW_BLOCKS:],
                "extra_keys": extra_keys[-WINDOW_BLOCKS:],
                "group_idx": 0,
                "kv_cache_spec_kind": "sliding_window",
                "kv_cache_spec_sliding_window": WINDOW_BLOCKS * size,
            }
        yield stored

    def _removed(self, event: Removed) -> Iterator[Body]:
        if event.medium is not Medium.GPU:
            yield {
                "type": "BlockRemoved",
                "block_hashes": [self._hash(key) for key in event.keys],
                "medium": event.medium,
                "group_idx": self._full_group,
            }
            return
        for key in event.keys:
            removed = {"type": "BlockRemoved", "block_hashes": [self._hash(key)], "medium": "GPU"}
            if copies := self._in_window_group.pop(key, 0):
                if copies > 1:
                    self._in_window_group[key] = copies - 1
                yield {**removed, "group_idx": 0}
            yield {**removed, "group_idx": self._full_group}

    def _hash(self, key: int) -> int | bytes:
        if self._config.byte_hashes:
            return hashlib.sha256(key.to_bytes(8)).digest()
        return key | 1 << 63  # Half of vLLM's are this large; all of ours are, to expose overflow.

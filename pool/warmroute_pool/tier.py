"""The pool as a secondary tier of vLLM's OffloadingConnector.

vLLM calls these methods from its scheduler, under a lock, so none of them waits for the store.
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.metrics import OffloadingConnectorStats
from vllm.v1.kv_offload.async_lookup import AsyncLookupManager
from vllm.v1.kv_offload.base import (
    Locality,
    LookupResult,
    Medium,
    OffloadingCounterMetadata,
    OffloadingEvent,
    OffloadingGaugeMetadata,
    OffloadPolicy,
    ReqContext,
)
from vllm.v1.kv_offload.tiering.base import (
    JobResult,
    SecondaryTierManager,
    SecondaryTierRequestContext,
    TransferJob,
)

from warmroute_pool import counters, identity, retention
from warmroute_pool.blocks import Layout
from warmroute_pool.engine import Engine
from warmroute_pool.options import read_options
from warmroute_pool.pool import Block, Outcome, Pool, Transfer

log = logging.getLogger(f"vllm.{__name__}")

_METRIC = "vllm:warmroute_pool_"
_GAUGES = {
    "id": "Equal for workers that share blocks: a digest of the store's address and the namespace.",
    "epoch": "Changes when a node of the store is flushed or restarted. 0 until first contact.",
    "up": "1 while the worker is using the store.",
    "capacity_tokens": "Tokens of this model that fit in the store.",
    "retained_bytes": "Bytes under a retention mark, of all workers.",
}


@dataclass(slots=True)
class _Request:
    marks: list[retention.Mark]
    used: list[Block] = field(default_factory=list)


class _Lookups(AsyncLookupManager):
    def __init__(self, tier_type: str, pool: Pool) -> None:
        self._pool = pool
        super().__init__(tier_type)

    def batch_lookup(self, keys: list[bytes], req_context: ReqContext) -> list[bool]:
        return self._pool.find(keys)


class ValkeyTier(SecondaryTierManager):
    medium = Medium.STORAGE

    def __init__(
        self,
        offloading_spec: Any,
        parent_ctx: Any,
        tier_type: str,
        backpressure_detector: Any = None,
        access_mode: str = "readwrite",
        **given: object,
    ) -> None:
        super().__init__(offloading_spec, parent_ctx, tier_type, backpressure_detector, access_mode)
        self.locality = Locality.REMOTE
        self._options = read_options(given)
        self._engine = Engine()
        self._engine.check_settings(offloading_spec.kv_events_config)
        config, size = offloading_spec.config, self.block_size_bytes
        facts = identity.describe(self._engine.core, config, size, self._options.weights_id)
        namespace = identity.digest(facts)
        parts = " ".join(f"{name}={identity.digest(fact)[:6]}" for name, fact in facts.items())
        log.info("KV pool namespace %s, from %s", namespace, parts)

        self._bytes_per_token = _bytes_per_token(config, size)
        self._announces = config.enable_kv_cache_events
        self._memory = parent_ctx.kv_view.cast("B")
        self._requests: dict[str, _Request] = {}
        self._jobs: list[tuple[TransferJob, Transfer | None]] = []
        self._events: list[OffloadingEvent] = []
        self._published: dict[str, int] = {}
        self._weights_changed = False
        self._pool = Pool(self._options, Layout(namespace, size), self._wake_if_stale)
        self._lookups = _Lookups(tier_type, self._pool)
        self._engine.before_weights_change(self._leave)

    def on_new_request(self, req_context: ReqContext) -> SecondaryTierRequestContext:
        # A block hash covers an adapter's name and path, but not what the path holds.
        if not self._options.share_lora and self._engine.uses_adapter(req_context.req_id):
            return SecondaryTierRequestContext(receives_stores=False)
        params = req_context.kv_transfer_params
        asked = params.get(retention.FIELD) if isinstance(params, dict) else None
        marks = [] if asked is None else retention.read_marks(asked)
        if marks is None:
            self._pool.counters.add("retention_invalid")
        self._requests[req_context.req_id] = _Request(marks or [])
        # vLLM then offers every block of the prompt, cached or not. That keeps a prefix fresh in
        # the store while it lives on the device, and puts back whatever the store has lost.
        return SecondaryTierRequestContext(policy=OffloadPolicy.REQUEST_LEVEL)

    def on_request_finished(self, req_context: ReqContext) -> None:
        self._lookups.cleanup(req_context.req_id)
        request = self._requests.pop(req_context.req_id, None)
        # After a long request the head, saved first, would be older than the tail.
        if request and request.used and self._is_up():
            self._pool.save(request.used)

    def lookup(self, key: bytes, req_context: ReqContext) -> LookupResult:
        if req_context.req_id not in self._requests or not self._is_up():
            return LookupResult.MISS
        found = self._lookups.lookup(key, req_context)
        if found is None:
            return LookupResult.RETRY
        return LookupResult.HIT if found else LookupResult.MISS

    def on_schedule_end(self, context: object) -> None:
        self._lookups.flush()

    def submit_load(self, job: TransferJob) -> None:
        transfer = None
        if job.materialize():
            transfer = self._pool.load([Block(key, row) for key, row in self._rows(job)])
        self._jobs.append((job, transfer))

    def submit_store(self, job: TransferJob) -> None:
        request, transfer = self._requests.get(job.req_context.req_id), None
        if request and not self._weights_changed:
            blocks = []
            for key, row in self._rows(job):
                position = job.req_context.get_offload_key_position(key) or 0
                asked = retention.retention_at(request.marks, position) if request.marks else 0
                blocks.append(Block(key, row, position, asked))
                request.used.append(Block(key, None, position))
            transfer = self._pool.save(blocks)
        self._jobs.append((job, transfer))

    def get_finished_jobs(self) -> list[JobResult]:
        results, running, behind = [], [], set()
        for job, transfer in self._jobs:
            # A request's saves are reported in order, so that events name parents first.
            line = (job.req_context.req_id, job.is_promotion)
            if transfer is None:
                results.append(JobResult(job.job_id, success=True, transfer_bytes=0))
            elif line not in behind and transfer.done():
                results.append(self._finish(job, transfer.result()))
            else:
                running.append((job, transfer))
                behind.add(line)
        self._jobs = list(running)
        return results

    def take_events(self) -> list[OffloadingEvent]:
        events, self._events = self._events, []
        return events

    def has_pending_work(self) -> bool:
        return bool(self._jobs or self._events)

    def drain_jobs(self) -> None:
        for _, transfer in self._jobs:
            if transfer:
                transfer.result()

    def shutdown(self) -> None:
        self._pool.close()
        self._lookups.shutdown()
        self._jobs.clear()
        self._memory.release()

    @classmethod
    def build_metric_definitions(cls, extra_config: dict[str, Any]) -> dict[str, Any]:
        return {
            **{_METRIC + name: OffloadingGaugeMetadata(text) for name, text in _GAUGES.items()},
            **{
                _METRIC + name: OffloadingCounterMetadata(text)
                for name, text in counters.DESCRIPTIONS.items()
            },
        }

    def get_stats(self) -> OffloadingConnectorStats:
        stats = OffloadingConnectorStats()
        self._published = self._gauges()
        for name, value in self._published.items():
            stats.set_gauge(_METRIC + name, value)
        for name, value in self._pool.counters.take().items():
            stats.increase_counter(_METRIC + name, value)
        return stats

    def _finish(self, job: TransferJob, outcome: Outcome) -> JobResult:
        context, keys = job.req_context, outcome.keys
        if job.is_promotion:
            # Otherwise the remembered hit would start the same load again, for ever.
            self._lookups.mark_miss(set(job.keys).difference(keys))
        elif keys and self._announces:
            self._events.append(
                OffloadingEvent(
                    keys=keys,
                    medium=self.medium,
                    removed=False,
                    locality=self.locality,
                    req_id=context.req_id,
                    positions=[context.get_offload_key_position(key) for key in keys],
                )
            )
        return JobResult(
            job.job_id,
            success=outcome.complete,
            successful_keys=keys if job.is_promotion and not outcome.complete else None,
            transfer_time=outcome.ended - outcome.started if outcome.moved_bytes else None,
            transfer_bytes=outcome.moved_bytes,
            finished_at=outcome.ended or None,
        )

    def _rows(self, job: TransferJob) -> Iterable[tuple[bytes, memoryview]]:
        size = self.block_size_bytes
        for key, chunk in zip(job.keys, job.chunk_ids.tolist(), strict=True):
            yield key, self._memory[chunk * size : (chunk + 1) * size]

    def _is_up(self) -> bool:
        return self._pool.monitor.up and not self._weights_changed

    def _leave(self) -> None:
        log.warning("The weights are changing, so this worker leaves the KV pool until it restarts")
        self._weights_changed = True

    def _gauges(self) -> dict[str, int]:
        monitor = self._pool.monitor
        return {
            "id": self._pool.id,
            "epoch": monitor.epoch,
            "up": int(self._is_up()),
            "capacity_tokens": int(monitor.capacity_bytes / self._bytes_per_token),
            "retained_bytes": monitor.retained_bytes,
        }

    def _wake_if_stale(self) -> None:
        if self._pool.counters or self._gauges() != self._published:
            self._engine.wake()


def _bytes_per_token(config: Any, block_bytes: int) -> float:
    """Windowed and recurrent layers keep few blocks per prompt, so full attention decides."""
    full = [group for group in config.groups if group.sliding_window_size_in_chunks is None]
    chunk = config.cache.blocks_per_chunk
    return float(sum(block_bytes / (g.tokens_per_block * chunk) for g in full or config.groups))

"""What a worker says about itself, parsed from its discovery endpoints."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from warmroute.api import Body
from warmroute.index.sockets import EventSource
from warmroute.scheduling.target import Tiers

# For a worker whose metrics do not say. Events correct the block size.
_BLOCK_SIZE = 16
_CAPACITY_TOKENS = 500_000

# vLLM's own shared tiers say nothing of their size. Misses lower our trust if this is too much.
_SHARED_TIERS = (b"fs", b"obj")
_SHARED_TIER_TOKENS = 50_000_000

_SAMPLE = re.compile(
    rb"\n(?:vllm:)?(process_start_time_seconds|cache_config_info|generation_tokens_total"
    rb"|prompt_tokens_total|kv_cache_usage_perc|kv_offload_config_info"
    rb"|kv_offload_tiering_read_(?:bytes|time)_total|warmroute_pool_\w+)(\{.*\})? (\S+)"
)
_LABEL = re.compile(rb'(\w+)="([^"]*)"')
_NUMBER = re.compile(rb"\d{1,18}")
_ENGINE = re.compile(rb'\bengine="(\d+)"')
_PROGRESS = (b"generation_tokens_total", b"prompt_tokens_total", b"kv_cache_usage_perc")


@dataclass(frozen=True, slots=True)
class Metrics:
    started: float | None = None
    block_size: int = _BLOCK_SIZE
    capacity_tokens: int = _CAPACITY_TOKENS
    prefix_caching: bool = True
    # Changes whenever the engine takes a step.
    progress: float = 0.0
    # The data-parallel engines behind the address.
    ranks: tuple[int, ...] = ()
    tiers: Tiers = Tiers()  # noqa: RUF009 - a tuple
    # "warmroute", or the name of vLLM's tier. Set also while the pool is down.
    pool_kind: str | None = None
    pool_read_tokens: float = 0.0
    pool_read_seconds: float = 0.0


def parse_metrics(text: bytes, rank: int | None = None) -> Metrics:
    """Those of one data-parallel rank; with None, of the first."""
    ranks: set[int] = set()
    values: defaultdict[bytes, float] = defaultdict(float)
    config: dict[bytes, bytes] = {}
    tier_types = set()
    for name, labels, value in _SAMPLE.findall(b"\n" + text):
        if engine := _ENGINE.search(labels):
            ranks.add(int(engine[1]))
            if int(engine[1]) != (min(ranks) if rank is None else rank):
                continue
        # Prometheus allows these. As NaN differs from itself, it would look like a restart.
        if not math.isfinite(float(value)):
            continue
        if name.endswith(b"_info"):
            found = {label: text for label, text in _LABEL.findall(labels) if text}
            tier_types.add(found.get(b"tier", b"").partition(b":")[2])
            config |= found
        elif name.startswith(b"warmroute_pool"):
            values[name] = float(value)
        else:
            values[name] += float(value)
    numbers = {name: int(value) for name, value in config.items() if _NUMBER.fullmatch(value)}
    block_size = numbers.get(b"block_size") or _BLOCK_SIZE
    host_tokens = numbers.get(b"cpu_kv_cache_size_tokens", 0)
    tokens_per_byte = host_tokens / (numbers.get(b"cpu_kv_cache_size_bytes") or math.inf)
    pool_kind, tiers = _tiers(values, tier_types, host_tokens)
    return Metrics(
        started=values.get(b"process_start_time_seconds"),
        block_size=block_size,
        capacity_tokens=numbers.get(b"kv_cache_size_tokens")
        or numbers.get(b"num_gpu_blocks", 0) * block_size
        or _CAPACITY_TOKENS,
        prefix_caching=config.get(b"enable_prefix_caching") != b"False",
        progress=sum(values[name] for name in _PROGRESS),
        ranks=tuple(sorted(ranks)),
        tiers=tiers,
        pool_kind=pool_kind,
        pool_read_tokens=values[b"kv_offload_tiering_read_bytes_total"] * tokens_per_byte,
        pool_read_seconds=values[b"kv_offload_tiering_read_time_total"],
    )


def _tiers(
    values: Mapping[bytes, float], tier_types: set[bytes], host_tokens: int
) -> tuple[str | None, Tiers]:
    if b"warmroute_pool_id" in values or b"ValkeyTier" in tier_types:
        if not values.get(b"warmroute_pool_up"):
            return "warmroute", Tiers(host_tokens)
        return "warmroute", Tiers(
            host_tokens,
            int(values[b"warmroute_pool_id"]),
            int(values[b"warmroute_pool_capacity_tokens"]) or _SHARED_TIER_TOKENS,
            values[b"warmroute_pool_epoch"],
        )
    for number, kind in enumerate(_SHARED_TIERS):
        if kind in tier_types:
            # Negative, to stay clear of our own pools' ids. Keys keep models apart.
            return kind.decode(), Tiers(host_tokens, -1 - number, _SHARED_TIER_TOKENS)
    return None, Tiers(host_tokens)


class _Card(msgspec.Struct):
    id: str
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None


class _Cards(msgspec.Struct):
    data: list[Body]


@dataclass(frozen=True, slots=True)
class Models:
    # The weights, as a hub id or a folder. Aliases share it, and so share their cache.
    root: str
    default: str
    cards: dict[str, Body]
    adapters: frozenset[str]
    max_tokens: float


def parse_models(text: bytes) -> Models:
    listed = msgspec.json.decode(text, type=_Cards).data
    cards = msgspec.convert(listed, list[_Card])
    base = next((card for card in cards if card.parent is None), None)
    if base is None:
        raise ValueError("/v1/models lists no model")
    adapters = frozenset(card.id for card in cards if card.parent is not None)
    return Models(
        base.root or base.id,
        base.id,
        {card["id"]: card for card in listed},
        adapters,
        base.max_model_len or math.inf,
    )


class _Publisher(msgspec.Struct):
    endpoint: str
    replay_endpoint: str | None = None
    topic: str = ""
    enable_kv_cache_events: bool = True


def parse_event_sources(text: bytes, host: str) -> dict[int, EventSource]:
    """By data-parallel rank, for those that publish."""
    ranks = msgspec.json.decode(text, type=dict[int, _Publisher | None])
    return {
        rank: EventSource(host, publisher.endpoint, publisher.replay_endpoint, publisher.topic)
        for rank, publisher in ranks.items()
        if publisher and publisher.enable_kv_cache_events
    }

"""What a worker says about itself, parsed from its discovery endpoints."""

import re
from dataclasses import dataclass

import msgspec

from warmroute.api import Body
from warmroute.index.sockets import EventSource

# For a worker whose metrics do not say. Events correct the block size.
_BLOCK_SIZE = 16
_CAPACITY_TOKENS = 500_000

_SAMPLE = re.compile(
    rb"\n(process_start_time_seconds|vllm:(?:cache_config_info|generation_tokens_total"
    rb"|prompt_tokens_total|kv_cache_usage_perc))(\{.*\})? (\S+)"
)
_LABEL = re.compile(rb'(\w+)="([^"]*)"')


@dataclass(frozen=True, slots=True)
class Metrics:
    started: float | None = None
    block_size: int = _BLOCK_SIZE
    capacity_tokens: int = _CAPACITY_TOKENS
    prefix_caching: bool = True
    # Changes whenever the engine takes a step.
    progress: float = 0.0


def parse_metrics(text: bytes) -> Metrics:
    started, progress = None, 0.0
    config: dict[bytes, bytes] = {}
    for name, labels, value in _SAMPLE.findall(b"\n" + text):
        if name == b"process_start_time_seconds":
            started = float(value)
        elif name == b"vllm:cache_config_info":
            config = dict(_LABEL.findall(labels))
        else:
            progress += float(value)
    numbers = {name: int(value) for name, value in config.items() if value.isdigit()}
    block_size = numbers.get(b"block_size") or _BLOCK_SIZE
    capacity = (
        numbers.get(b"kv_cache_size_tokens")
        or numbers.get(b"num_gpu_blocks", 0) * block_size
        or _CAPACITY_TOKENS
    )
    caching = config.get(b"enable_prefix_caching") != b"False"
    return Metrics(started, block_size, capacity, caching, progress)


class _Card(msgspec.Struct):
    id: str
    root: str | None = None
    parent: str | None = None


class _Cards(msgspec.Struct):
    data: list[Body]


@dataclass(frozen=True, slots=True)
class Models:
    # The weights, as a hub id or a folder. Aliases share it, and so share their cache.
    root: str
    default: str
    cards: dict[str, Body]
    adapters: frozenset[str]


def parse_models(text: bytes) -> Models:
    listed = msgspec.json.decode(text, type=_Cards).data
    cards = msgspec.convert(listed, list[_Card])
    base = next((card for card in cards if card.parent is None), None)
    if base is None:
        raise ValueError("/v1/models lists no model")
    adapters = frozenset(card.id for card in cards if card.parent is not None)
    return Models(base.root or base.id, base.id, {card["id"]: card for card in listed}, adapters)


class _Publisher(msgspec.Struct):
    endpoint: str
    replay_endpoint: str | None = None
    topic: str = ""
    enable_kv_cache_events: bool = True


def parse_event_sources(text: bytes, host: str) -> list[EventSource]:
    """One for each data-parallel rank that publishes."""
    ranks = msgspec.json.decode(text, type=dict[str, _Publisher | None])
    return [
        EventSource(host, rank.endpoint, rank.replay_endpoint, rank.topic)
        for rank in ranks.values()
        if rank and rank.enable_kv_cache_events
    ]

"""The messages between replicas. They hold counts and hashes, never text or token ids."""

from typing import NamedTuple

import msgspec

from warmroute.index.pool import Sketch


class WorkerLoad(NamedTuple):
    """One replica's share of a worker's load."""

    requests: int
    tokens: int
    prefill_seconds: float
    link_seconds: float


class Woke(msgspec.Struct, array_like=True, tag=0):
    model: str
    mark: int


class Rested(msgspec.Struct, array_like=True, tag=1):
    model: str
    worker: str
    marks: tuple[int, ...]
    length: int
    shared_tokens: int
    turn_seconds: float
    # The prompt's packed keys, for a worker whose cache no events describe.
    keys: bytes
    # For a worker with a pool.
    pooled: Sketch | None


class Order(msgspec.Struct, array_like=True, tag=2):
    """All that the operator wants of one server. It replaces the last order for that URL."""

    url: str
    # None leaves it to each replica's configuration.
    present: bool | None
    drained_ranks: list[int | None]


Event = Woke | Rested | Order


class News(msgspec.Struct, array_like=True):
    """The counts replace the sender's last ones, so a lost message does no lasting harm."""

    replica: str
    loads: dict[str, WorkerLoad]
    held: int
    # For each tenant: its requests in flight, and all that it has made on this replica.
    tenants: dict[str, tuple[int, int]]
    events: list[Event]


decode_news = msgspec.msgpack.Decoder(News).decode

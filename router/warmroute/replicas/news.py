"""The messages between replicas. They hold counts and hashes, never text or token ids."""

from typing import Annotated, NamedTuple

import msgspec

from warmroute.index.pool import Sketch

# These go into the scheduler's sums, where one NaN would leave no worker to choose.
_Count = Annotated[int, msgspec.Meta(ge=0)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class WorkerLoad(NamedTuple):
    """One replica's share of a worker's load."""

    requests: _Count
    tokens: _Count
    prefill_seconds: _Seconds
    link_seconds: _Seconds


class Woke(msgspec.Struct, array_like=True, tag=0):
    model: str
    mark: int


class Rested(msgspec.Struct, array_like=True, tag=1):
    model: str
    worker: str
    marks: tuple[int, ...]
    length: _Count
    shared_tokens: _Count
    turn_seconds: _Seconds
    # The prompt's packed keys, for a worker whose cache no events describe.
    keys: bytes
    # For a worker with a pool.
    pooled: Sketch | None

    def __post_init__(self) -> None:
        if len(self.keys) % 8:
            raise ValueError("keys are 8 bytes each")
        if self.pooled and len(self.pooled.tail) != min(self.pooled.blocks, 2):
            raise ValueError("a sketch ends in its prompt's last two keys")


class Order(msgspec.Struct, array_like=True, tag=2):
    """All that the operator wants of one server. It replaces the last order for that URL."""

    url: str
    # None leaves it to each replica's configuration.
    present: bool | None
    drained_ranks: list[int | None]
    # The pod that it is about, if the server was discovered as one.
    instance: str = ""
    # Keeps a server's name the same on replicas that start later.
    name: Annotated[str, msgspec.Meta(pattern=r"^worker-[0-9]{1,9}\Z")] | None = None


Event = Woke | Rested | Order


class News(msgspec.Struct, array_like=True):
    """The counts replace the sender's last ones, so a lost message does no lasting harm."""

    replica: str
    loads: dict[str, WorkerLoad]
    held: _Count
    # For each tenant: its requests in flight, and all that it has made on this replica.
    tenants: dict[str, tuple[int, int]]
    events: list[Event]


decode_news = msgspec.msgpack.Decoder(News).decode
